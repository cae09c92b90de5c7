"""Parses program text, and refuses all of Python that a program may not use."""

import ast
import operator
import textwrap
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

from gradwire.errors import Origin, ProgramError
from gradwire.limits import Limits

# Each operator's op, and what it does to plain numbers.
OPERATORS: dict[type[ast.AST], tuple[str, Callable[..., Any]]] = {
    ast.Add: ("add", operator.add),
    ast.Sub: ("subtract", operator.sub),
    ast.Mult: ("multiply", operator.mul),
    ast.Div: ("divide", operator.truediv),
    ast.FloorDiv: ("floor_div", operator.floordiv),
    ast.Mod: ("floor_mod", operator.mod),
    ast.Pow: ("pow", operator.pow),
    ast.MatMult: ("matmul", operator.matmul),
    ast.BitAnd: ("bitwise_and", operator.and_),
    ast.BitOr: ("bitwise_or", operator.or_),
    ast.BitXor: ("bitwise_xor", operator.xor),
    ast.Invert: ("bitwise_not", lambda x: (not x) if isinstance(x, bool) else ~x),
    ast.USub: ("negative", operator.neg),
    ast.Eq: ("equal", operator.eq),
    ast.NotEq: ("not_equal", operator.ne),
    ast.Lt: ("less", operator.lt),
    ast.LtE: ("less_equal", operator.le),
    ast.Gt: ("greater", operator.gt),
    ast.GtE: ("greater_equal", operator.ge),
}
_ALLOWED = (
    *OPERATORS,
    *(ast.Assign, ast.Expr, ast.Name, ast.Constant, ast.List, ast.Tuple, ast.Load, ast.Store),
    *(ast.BinOp, ast.UnaryOp, ast.UAdd, ast.Compare, ast.Subscript, ast.Slice),
    *(ast.Call, ast.keyword, ast.Lambda, ast.arguments, ast.arg),
)
_LOGIC = "use & | and ~, with brackets round each comparison"
_LOOP = ("a loop", "work on whole tensors, or use vmap")
_REFUSED: dict[type[ast.AST], tuple[str, str]] = {
    ast.Attribute: ("attribute access", "call an op: transpose(x) for x.T, sum(x) for x.sum()"),
    ast.BoolOp: ("'and' or 'or'", _LOGIC),
    ast.Not: ("'not'", _LOGIC),
    ast.IfExp: ("'if'", "use where(cond, a, b)"),
    ast.If: ("'if'", "use where(cond, a, b)"),
    ast.AugAssign: ("assignment with an operator", "write h = h + 1"),
    ast.FunctionDef: ("'def'", "write f = lambda x: ..."),
    ast.Import: ("'import'", "call the ops by their bare names"),
    ast.ImportFrom: ("'import'", "call the ops by their bare names"),
    **dict.fromkeys((ast.For, ast.While, ast.ListComp, ast.GeneratorExp), _LOOP),
}
_FORM = "write lines of name = expression"
_FILENAME = "<program>"

# Python's parser would copy a caller's text to the log.
warnings.filterwarnings("ignore", module=_FILENAME)


def _refuse(line: int | None, problem: str, fix: str) -> NoReturn:
    error = ProgramError(problem, fix)
    error.locate(Origin(line))
    raise error


def _check(statement: ast.stmt) -> None:
    pending: list[tuple[ast.AST, int]] = [(statement, statement.lineno)]
    while pending:
        node, line = pending.pop()
        line = getattr(node, "lineno", line)
        if not isinstance(node, _ALLOWED):
            what, fix = _REFUSED.get(type(node), (f"Python's {type(node).__name__}", _FORM))
            _refuse(line, f"{what} is not allowed in a program", fix)
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            _refuse(line, "a tensor cannot be changed", "make a new one with where() or concat()")
        if isinstance(node, ast.Lambda):
            spec, names = node.args, {arg.arg for arg in node.args.args}
            extras = (spec.vararg, spec.kwarg, spec.defaults, spec.kwonlyargs, spec.posonlyargs)
            if any(extras) or len(names) < len(spec.args):
                _refuse(line, "a lambda takes only plain, distinct names", "write lambda a, b: ...")
        if isinstance(node, ast.Call):
            keywords = [keyword.arg for keyword in node.keywords]
            if None in keywords or len(set(keywords)) < len(keywords):
                _refuse(line, "a keyword is repeated or unpacked", "write each name=value once")
        pending.extend((child, line) for child in ast.iter_child_nodes(node))


def parse(text: str, limits: Limits) -> list[ast.Assign]:
    """Give the program's assignments; a bare last expression is assigned to `result`."""
    size = len(text.encode(errors="replace"))
    limits.check("max_program_bytes", "the program's bytes are", size, "send tensors as inputs")
    try:
        statements = ast.parse(textwrap.dedent(text), _FILENAME).body
    except SyntaxError as error:
        _refuse(error.lineno or 1, f"cannot read the program: {error.msg}", _FORM)
    except ValueError:
        _refuse(1, "the program holds a character that is not text", "remove it")
    except (RecursionError, MemoryError):
        _refuse(1, "an expression is too long or too deeply nested", "split it over several lines")
    if not statements:
        _refuse(1, "the program is empty", _FORM)
    assignments = []
    for statement in statements:
        _check(statement)
        if isinstance(statement, ast.Expr):
            if statement is not statements[-1]:
                _refuse(statement.lineno, "only the last line may be a bare expression", _FORM)
            statement = ast.Assign([ast.Name("result")], statement.value, lineno=statement.lineno)
        assert isinstance(statement, ast.Assign)
        assignments.append(statement)
    return assignments
