"""Builds the text of an LLVM module, with loops and branches as `with` blocks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gradwire.dtypes import Array
from gradwire.native.target import Target
from gradwire.native.values import I64, POINTER, Index, Operand, Type, Value

_OFTEN = 2000


def _weights(taken: int, passed: int) -> str:
    return f', !prof !{{!"branch_weights", i32 {taken}, i32 {passed}}}'


class Module:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.declarations: dict[str, str] = {}
        self._definitions: list[str] = []
        self._names: dict[str, str] = {}

    def define(self, function: "Function", name: str | None = None) -> str:
        """Add a function and give its name. Equal functions without a name are added once."""
        result, text = function.returns.name if function.returns else "void", function.text()
        if name is None and text in self._names:
            return self._names[text]
        linkage = "" if name else "internal "
        name = self._names[text] = name or f"local{len(self._names)}"
        self._definitions.append(f"define {linkage}{result} @{name}{text}")
        self.declarations[name] = ""
        return name

    def data(self, content: bytes, writable: bool = False) -> str:
        escaped = "\\" + content.hex("\\")
        text = (
            f'{"global" if writable else "constant"} [{len(content)} x i8] c"{escaped}", align 64'
        )
        if writable or text not in self._names:
            self._names[text] = f"data{len(self._definitions)}"
            self._definitions.append(f"@{self._names[text]} = internal {text}")
        return self._names[text]

    def __str__(self) -> str:
        # Without the widths, LLVM would split 512-bit vectors on some processors.
        attributes = (
            'attributes #0 = { nounwind noinline "prefer-vector-width"="512" '
            '"min-legal-vector-width"="512" }'
        )
        return "\n".join([*self.declarations.values(), *self._definitions, attributes])


class Variable:
    """A value that can be assigned. LLVM turns it into a register."""

    def __init__(self, initial: Value) -> None:
        self._initial = initial
        spelled = initial.type.spelled(initial.lanes)
        self._slot = initial.function.allocate(spelled)
        self.set(initial)

    def get(self) -> Value:
        return self._slot.load(self._initial.type, self._initial.lanes)

    def set(self, value: Operand) -> None:
        self._slot.store(self._initial.like(value).spread(self._initial.lanes))


class Loop:
    def __init__(self, function: "Function") -> None:
        self._function = function
        self.head, self.end = function.label(), function.label()

    def exit_if(self, condition: Value, rare: bool = False) -> None:
        self._function.jump_if(condition, self.end, _weights(1, _OFTEN) * rare)

    def repeat_if(self, condition: Value) -> None:
        self._function.jump_if(condition, self.head)


class Function:
    def __init__(
        self,
        module: Module,
        parameters: Sequence[Type],
        returns: Type | None,
        disjoint: bool = False,
    ) -> None:
        """`disjoint` promises that no pointer parameter reaches what another one writes."""
        self.module, self.returns, self._disjoint = module, returns, disjoint
        self.parameters = [Value(self, type, 1, f"%p{at}") for at, type in enumerate(parameters)]
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._count = 0

    def text(self) -> str:
        pointer = "ptr noalias" if self._disjoint else "ptr"
        parameters = ", ".join(str(one).replace("ptr", pointer) for one in self.parameters)
        return "\n".join([f"({parameters}) #0 {{", *self._slots, *self._lines, "unreachable }"])

    def emit(self, line: str) -> None:
        self._lines.append(line)

    def label(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def value(self, instruction: str, type: Type, lanes: int = 1) -> Value:
        ref = "%" + self.label()
        self._lines.append(f"{ref} = {instruction}")
        return Value(self, type, lanes, ref)

    def constant(self, type: Type, number: float, lanes: int = 1) -> Value:
        return Value(self, type, 1, type.literal(number)).spread(lanes)

    def index(self, number: Index) -> Value:
        return number if isinstance(number, Value) else self.constant(I64, number)

    def vector(self, type: Type, numbers: Sequence[float]) -> Value:
        if len(numbers) == 1:
            return self.constant(type, numbers[0])
        items = ", ".join(f"{type.name} {type.literal(number)}" for number in numbers)
        return Value(self, type, len(numbers), f"<{items}>")

    def table(self, content: Array | bytes) -> Value:
        data = content if isinstance(content, bytes) else content.tobytes()
        return self.symbol(self.module.data(data))

    def symbol(self, name: str) -> Value:
        self.module.declarations.setdefault(
            name, "" if name.startswith("data") else f"@{name} = external global i8"
        )
        return Value(self, POINTER, 1, f"@{name}")

    def allocate(self, spelled: str) -> Value:
        ref = "%" + self.label()
        self._slots.append(f"{ref} = alloca {spelled}, align 64")
        return Value(self, POINTER, 1, ref)

    def array(self, type: Type, count: int) -> Value:
        return self.allocate(f"[{count} x {type.name}]")

    def _call_text(self, callee: str | Value, result: str, args: Sequence[Value]) -> str:
        if isinstance(callee, str):
            types = ", ".join(arg.type.spelled(arg.lanes) for arg in args)
            self.module.declarations.setdefault(callee, f"declare {result} @{callee}({types})")
        name = f"@{callee}" if isinstance(callee, str) else callee.ref
        return f"call {result} {name}({', '.join(map(str, args))})"

    def call(self, callee: str | Value, returns: Type, *args: Value, lanes: int = 1) -> Value:
        return self.value(self._call_text(callee, returns.spelled(lanes), args), returns, lanes)

    def run(self, callee: str, *args: Value) -> None:
        """Call a function that returns nothing."""
        self.emit(self._call_text(callee, "void", args))

    def finish(self, result: Operand | None = None) -> None:
        """Return. What follows in the same block is never reached."""
        if self.returns and result is not None and not isinstance(result, Value):
            result = self.constant(self.returns, result)
        self.emit(f"ret {result or 'void'}\n{self.label()}:")

    def finish_if(self, condition: Value, result: Operand | None = None) -> None:
        with self.when(condition, rare=True):
            self.finish(result)

    def jump_if(self, condition: Value, destination: str, weights: str = "") -> None:
        onward = self.label()
        self.emit(f"br {condition}, label %{destination}, label %{onward}{weights}\n{onward}:")

    def _enter(self, label: str) -> None:
        self.emit(f"br label %{label}\n{label}:")

    @contextmanager
    def when(self, condition: Value, rare: bool = False) -> Iterator[None]:
        end = self.label()
        self.jump_if(~condition, end, _weights(_OFTEN, 1) * rare)
        yield
        self._enter(end)

    @contextmanager
    def forever(self) -> Iterator[Loop]:
        loop = Loop(self)
        self._enter(loop.head)
        yield loop
        self.emit(f"br label %{loop.head}\n{loop.end}:")

    @contextmanager
    def loop(
        self, stop: Index, step: int = 1, start: Index = 0, hot: bool = False
    ) -> Iterator[Value]:
        """A `hot` loop has first call on the registers."""
        counter = Variable(self.index(start))
        with self.forever() as loop:
            index = counter.get()
            loop.exit_if(index >= stop, hot)
            yield index
            counter.set(index + step)
