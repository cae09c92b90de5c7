"""Builds a program's graph by walking its syntax tree. No program is ever executed as Python."""

import ast
import contextlib
import functools
import operator
import unicodedata
from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from gradwire.errors import ArgumentError, Origin, ProgramError, brief, suggest
from gradwire.graph import Tensor, current_trace, located
from gradwire.limits import Limits
from gradwire.ops.arguments import checked, checked_tensor
from gradwire.programs.syntax import OPERATORS, parse
from gradwire.registry import OPS
from gradwire.transforms.functions import TRANSFORMS

Scope: TypeAlias = ChainMap[str, Any]
_NUMBER = int | float | complex
_MAX_LITERAL_BITS = 1024


class _Items(list[Any]):
    """A list that knows its size with all nesting counted, which sharing can double every line."""

    weight = 1


class _Tuple(tuple[Any, ...]):
    weight = 1


def _identifier(name: str) -> str:
    return unicodedata.normalize("NFKC", name)  # As Python's parser spells it.


class Program:
    """The names that a program's inputs and lines define."""

    def __init__(self, inputs: Mapping[str, Tensor], limits: Limits) -> None:
        self._limits = limits
        self._scope: Scope = ChainMap({_identifier(name): x for name, x in inputs.items()})
        self._lines: dict[str, int] = {}
        self.last_names: list[str] = []  # Those that the last line read assigns.
        self.mentioned: set[str] = set()

    def extended(self, tensors: Mapping[str, Tensor]) -> "Program":
        """Start a program that sees this one's names and `tensors`, and changes nothing here."""
        other = Program(tensors, self._limits)
        other._scope.maps += self._scope.maps
        return other

    def read(self, text: str) -> None:
        for statement in parse(text, self._limits):
            self.mentioned.update(
                node.id for node in ast.walk(statement.value) if isinstance(node, ast.Name)
            )
            with located(Origin(statement.lineno)):
                try:
                    value = _evaluate(statement.value, self._scope)
                except RecursionError:
                    raise ProgramError(
                        "calls are nested too deeply", "split the expression over several lines"
                    ) from None
                names = [name for target in statement.targets for name in self._bind(target, value)]
                self._lines.update(dict.fromkeys(names, statement.lineno))
                self.last_names = list(dict.fromkeys(names))

    def _bind(self, target: ast.expr, value: Any) -> list[str]:
        if isinstance(target, ast.Name):
            self._scope[target.id] = value
            return [target.id]
        assert isinstance(target, ast.Tuple | ast.List)
        if not isinstance(value, tuple | list) or len(value) != len(target.elts):
            found = f"{len(value)} values" if isinstance(value, tuple | list) else brief(value)
            raise ProgramError(
                f"cannot unpack {found} into {len(target.elts)} names", "give one name a value"
            )
        return [name for pair in zip(target.elts, value, strict=True) for name in self._bind(*pair)]

    def __contains__(self, name: str) -> bool:
        return _identifier(name) in self._scope

    def value(self, name: str) -> Any:
        return self._scope.get(_identifier(name))

    def tensor(self, name: str) -> Tensor:
        if name not in self:
            raise ProgramError(f"there is no output {brief(name)}", suggest(name, self._scope))
        value = self.value(name)
        with located(Origin(self._lines.get(name))):
            if isinstance(value, tuple) or callable(value):
                raise ProgramError(
                    f"the output {brief(name)} is a {'function' if callable(value) else 'tuple'}",
                    "call it" if callable(value) else "unpack it, as in a, b = ...",
                )
            return checked_tensor(value)


@functools.cache
def _builtin(name: str) -> Callable[..., Any]:
    return _named(name, checked(OPS[name] if name in OPS else TRANSFORMS[name]))


def _named(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Put `name` on the errors of `function`, and of the function that a transform returns."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with located(Origin(current_trace().origin.line, name)):
            result = function(*args, **kwargs)
        return _named(name, result) if callable(result) else result

    return call


def _look_up(name: str, scope: Scope, wants_function: bool) -> Any:
    is_builtin = name in OPS or name in TRANSFORMS
    if name in scope and not (wants_function and is_builtin and not callable(scope[name])):
        return scope[name]
    if is_builtin:
        return _builtin(name)
    if wants_function:
        known = [*OPS, *TRANSFORMS, *(other for other in scope if callable(scope[other]))]
        raise ProgramError(
            f"there is no op {brief(name)}", suggest(name, known, "use an op from GET /v1/ops")
        )
    raise ProgramError(
        f"the name {brief(name)} is not defined",
        suggest(name, scope, "give it as an input, or assign it on an earlier line"),
    )


def _function(node: ast.expr, scope: Scope) -> Any:
    """Evaluate where a function is expected, so that an input may share its name with an op."""
    return _look_up(node.id, scope, True) if isinstance(node, ast.Name) else _evaluate(node, scope)


def _call(node: ast.Call, scope: Scope) -> Any:
    function = _function(node.func, scope)
    if not callable(function):
        raise ProgramError(f"{brief(function)} cannot be called", "index with [], multiply with *")
    transforms = isinstance(node.func, ast.Name) and node.func.id in TRANSFORMS
    args = [
        (_function if transforms and at == 0 else _evaluate)(arg, scope)
        for at, arg in enumerate(node.args)
    ]
    return function(*args, **{str(one.arg): _evaluate(one.value, scope) for one in node.keywords})


def _lambda(node: ast.Lambda, scope: Scope) -> Callable[..., Any]:
    names = [arg.arg for arg in node.args.args]
    running = False

    def function(*args: Any, **kwargs: Any) -> Any:
        nonlocal running
        if len(args) > len(names) or set(kwargs) != set(names[len(args) :]):
            raise ArgumentError(
                f"a lambda of {len(names)} arguments got {len(args) + len(kwargs)}",
                f"pass {', '.join(names) or 'none'}",
            )
        if running:
            raise ProgramError("a lambda calls itself", "write the steps out")
        running = True
        try:
            return _evaluate(
                node.body, scope.new_child(dict(zip(names, args, strict=False), **kwargs))
            )
        finally:
            running = False

    return function


def _operate(symbol: ast.AST, *operands: Any) -> Any:
    name, on_numbers = OPERATORS[type(symbol)]
    if all(isinstance(operand, _NUMBER) for operand in operands):
        # Numbers stay literals, with all their digits. What Python refuses is left to the op.
        with contextlib.suppress(ArithmeticError, TypeError):
            if name == "pow":
                float(operands[0]) ** operands[1]  # Overflows before the integers grow long.
            result = on_numbers(*operands)
            turned_complex = isinstance(result, complex) and complex not in map(type, operands)
            if not turned_complex and not (
                isinstance(result, int) and result.bit_length() > _MAX_LITERAL_BITS
            ):
                return result
    return _builtin(name)(*operands)


def _arithmetic(node: ast.BinOp, scope: Scope) -> Any:
    chain = [node]
    while isinstance(chain[-1].left, ast.BinOp):  # A long sum is as deep as it is long.
        chain.append(chain[-1].left)
    value = _evaluate(chain[-1].left, scope)
    for link in reversed(chain):
        current_trace().charge_step()
        value = _operate(link.op, value, _evaluate(link.right, scope))
    return value


def _sequence(node: ast.List | ast.Tuple, scope: Scope) -> Any:
    values = [_evaluate(item, scope) for item in node.elts]
    items = _Items(values) if isinstance(node, ast.List) else _Tuple(values)
    items.weight = 1 + sum(getattr(value, "weight", 1) for value in values)
    current_trace().charge_step(items.weight)
    return items


def _evaluate(node: ast.expr | None, scope: Scope) -> Any:
    if node is None:
        return None
    trace = current_trace()
    trace.charge_step()
    if node.lineno != trace.origin.line:
        with located(Origin(node.lineno)):
            return _evaluate(node, scope)
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return _look_up(name, scope, False)
        case ast.Call():
            return _call(node, scope)
        case ast.BinOp():
            return _arithmetic(node, scope)
        case ast.UnaryOp(symbol, operand):
            value = _evaluate(operand, scope)
            return value if isinstance(symbol, ast.UAdd) else _operate(symbol, value)
        case ast.Compare(left, symbols, others):
            values = [_evaluate(side, scope) for side in (left, *others)]
            return functools.reduce(operator.and_, map(_operate, symbols, values, values[1:]))
        case ast.List() | ast.Tuple():
            return _sequence(node, scope)
        case ast.Slice(lower, upper, step):
            return slice(*(_evaluate(bound, scope) for bound in (lower, upper, step)))
        case ast.Subscript(whole, index):
            value, at = _evaluate(whole, scope), _evaluate(index, scope)
            if isinstance(value, tuple) and type(at) is int and -len(value) <= at < len(value):
                return value[at]
            return _builtin("getitem")(value, at)
    assert isinstance(node, ast.Lambda)
    return _lambda(node, scope)
