"""Spreads a kernel's points over CUDA threads. None uses atomics, so every run rounds alike."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gradwire.cuda.accumulators import STATE_BYTES, THREADS, accumulator_for
from gradwire.cuda.instructions import TYPES, expression
from gradwire.dtypes import UINT8
from gradwire.lowering.kernels import NO_BUFFER, SCANS, Access, Buffer, Kernel

_BUSY_BLOCKS = 1024  # About enough to fill a large card.
_WARP = 32


class Function(NamedTuple):
    """A CUDA kernel. It takes a pointer for each of `buffers`, and one to the fault flag."""

    text: str  # All that follows its name.
    grid: tuple[int, int]
    buffers: tuple[int, ...]


def _ceiling(count: int, size: int) -> int:
    return -(-count // size)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


class Loops:
    """Each thread has a point along the `outer` axes, and walks part of the `inner` ones."""

    def __init__(
        self, kernel: Kernel, buffers: Sequence[Buffer], scratch: Callable[[Buffer], int]
    ) -> None:
        self._kernel, self._buffers, self._scratch = kernel, buffers, scratch
        self._pointers: dict[int, str] = {}
        self._combined = [store for store in kernel.stores if store.combine != "set"]
        self._kind = self._combined[0].combine if self._combined else "set"
        axes = range(len(kernel.shape))
        self._inner = list(kernel.axes)
        if self._kind == "scatter":
            self._inner = [axis for axis in axes if not self._combined[0].access.strides[axis]]
        self._outer = [axis for axis in axes if axis not in self._inner]
        self._length = math.prod(kernel.shape[axis] for axis in self._inner)
        self._lines = kernel.size // self._length

    def functions(self) -> Iterator[Function]:
        if self._kind == "set":
            return self._map()
        if self._kind == "scatter":
            return self._scatter()
        return self._scan() if self._kind in SCANS else self._reduce()

    def _function(self, lines: Sequence[str], blocks: int, parts: int = 1) -> Function:
        kernel, numbers = self._kernel, tuple(self._pointers)
        reaches = [
            abs(a.offset) + sum(abs(n * s) for n, s in zip(kernel.shape, a.strides, strict=True))
            for a in kernel.accesses()
        ]
        index = "int" if max([kernel.size, *reaches]) < 1 << 30 else "long long"
        pointers = "".join(
            f"{TYPES[self._buffers[number].dtype]}* __restrict__ {name}, "
            for number, name in self._pointers.items()
        )
        self._pointers = {}
        body = "\n".join([f"typedef {index} Index;", *lines])
        return Function(f"({pointers}int* fault) {{\n{body}\n}}", (blocks, parts), numbers)

    def _pointer(self, buffer: int) -> str:
        return self._pointers.setdefault(buffer, f"p{len(self._pointers)}")

    def _place(self, access: Access, looked_up: Sequence[int] = ()) -> str:
        terms = [f"i{axis} * {stride}" for axis, stride in enumerate(access.strides) if stride]
        terms += [f"v{n} * {access.step}" for n in looked_up]
        position = " + ".join([str(access.offset), *terms])
        if access.buffer == NO_BUFFER:
            return position
        return f"{self._pointer(access.buffer)}[{position}]"

    def _coordinates(self, position: str, axes: Sequence[int]) -> Iterator[str]:
        sizes = [self._kernel.shape[axis] for axis in axes]
        for at, axis in enumerate(axes):
            wrapped = f" % {sizes[at]}" if at else ""
            yield f"const Index i{axis} = {position} / {math.prod(sizes[at + 1 :])}{wrapped};"

    def _point(self) -> Iterator[str]:
        """Work out every instruction at `line` and `at`, and then do the plain stores."""
        yield from self._coordinates("at", self._inner)
        body = self._kernel.body
        for number, one in enumerate(body):
            place = self._place(one.access, one.args) if one.access else ""
            type = TYPES[one.dtype]
            yield f"const {type} v{number} = ({type})({expression(one, body, place)});"
        for store in self._kernel.stores:
            if store.combine == "set":
                yield f"{self._place(store.access)} = v{store.args[0]};"

    def _thread_for_each_line(self, parts: int = 1) -> tuple[list[str], int]:
        """Give each of a line's `parts` a thread. Also give the number of blocks."""
        opening = [
            f"const Index thread = Index(blockIdx.x) * {THREADS} + threadIdx.x;",
            f"if (thread >= {self._lines * parts}) return;",
            f"const Index line = thread % {self._lines}, part = thread / {self._lines};",
            *self._coordinates("line", self._outer),
        ]
        return opening, _ceiling(self._lines * parts, THREADS)

    def _map(self) -> Iterator[Function]:
        opening, blocks = self._thread_for_each_line()
        yield self._function([*opening, *self._point()], blocks)

    def _scatter(self) -> Iterator[Function]:
        """Each thread reads all of its line's indices, and adds the terms whose targets it owns."""
        spare = _ceiling(_BUSY_BLOCKS * THREADS // 4, self._lines)
        parts = _power_of_two(min(spare, _ceiling(self._length, 16)))
        opening, blocks = self._thread_for_each_line(parts)
        lines = [*opening, f"for (Index at = 0; at < {self._length}; at++) {{", *self._point()]
        for store in self._combined:
            term, index = store.args
            target = self._place(store.access, [index])
            lines.append(f"if ((v{index} & {parts - 1}) == part) {target} += v{term};")
        yield self._function([*lines, "}"], blocks)

    def _each(self, template: str, partials: int | None = None, count: int = 0) -> list[str]:
        """Fill in the template for each accumulator. `{kept}` is its `count` partial results."""
        lines = []
        for n, store in enumerate(self._combined):
            fields = {"a": f"a{n}", "A": accumulator_for(self._kernel, store, self._length)}
            fields["values"] = ", ".join(f"v{arg}" for arg in store.args)
            if "{target}" in template:
                fields["target"] = self._place(store.access)
            if partials is not None:
                start = f"{self._pointer(partials)} + {n * count * STATE_BYTES}"
                fields["kept"] = f"(({fields['A']}*)({start}))"
            lines.append(template.format_map(fields))
        return lines

    def _room_for_partials(self, count: int) -> int:
        return self._scratch(Buffer(UINT8, len(self._combined) * count * STATE_BYTES))

    def _accumulate(self) -> list[str]:
        return [*self._point(), *self._each("{a} = {a}.then({A}::of({values}));")]

    def _scan(self) -> Iterator[Function]:
        """One pass totals each part of a line. The next starts from the parts before its own."""
        spare = _ceiling(_BUSY_BLOCKS * THREADS // 4, self._lines)
        parts = min(spare, math.isqrt(self._length)) if self._length > 256 else 1
        size, count = _ceiling(self._length, parts), self._lines * parts
        opening, blocks = self._thread_for_each_line(parts)
        opening += self._each("{A} {a} = {A}::none();")
        is_mine = f"at < (part + 1) * {size} && at < {self._length}"
        walk = f"for (Index at = part * {size}; {is_mine}; at++) {{"
        if parts > 1:
            partials = self._room_for_partials(count)
            keep = self._each("{kept}[thread] = {a};", partials, count)
            yield self._function([*opening, walk, *self._accumulate(), "}", *keep], blocks)
            opening.append(f"for (Index other = line; other < thread; other += {self._lines}) {{")
            opening += [*self._each("{a} = {a}.then({kept}[other]);", partials, count), "}"]
        store = self._each("{target} = {a}.result();")
        yield self._function([*opening, walk, *self._accumulate(), *store, "}"], blocks)

    def _reduce(self) -> Iterator[Function]:
        """Lanes of one block share a line. Too few lines for the card are also cut into parts."""
        is_along_memory = len(self._kernel.shape) - 1 in self._inner
        # Otherwise a warp takes neighbouring lines, so that it still reads neighbouring numbers.
        most_lanes = THREADS // (1 if is_along_memory else min(_power_of_two(self._lines), _WARP))
        lanes = min(_power_of_two(_ceiling(self._length, 4)), most_lanes)
        blocks = _ceiling(self._lines, THREADS // lanes)
        parts = max(min(_BUSY_BLOCKS // blocks, self._length // (16 * lanes)), 1)

        def function(length: int, parts: int, step: list[str], finish: list[str]) -> Function:
            rows = THREADS // lanes
            apart = 1 if is_along_memory else rows
            lines = [
                f"const int lane = threadIdx.x / {apart} % {lanes};",
                f"const int row = threadIdx.x / {lanes if is_along_memory else 1} % {rows};",
                f"const Index line = Index(blockIdx.x) * {rows} + row, part = blockIdx.y;",
                *self._coordinates("line", self._outer),
                *self._each("{A} {a} = {A}::none();"),
                f"if (line < {self._lines})",
                f"for (Index at = part * {lanes} + lane; at < {length}; at += {lanes * parts}) {{",
                *step,
                "}",
                *self._each(f"{{a}} = joined({{a}}, lane, {lanes}, {apart});" * (lanes > 1)),
                f"if (line < {self._lines} && lane == 0) {{",
                *finish,
                "}",
            ]
            return self._function(lines, blocks, parts)

        store = "{target} = {a}.result();"
        if parts == 1:
            yield function(self._length, 1, self._accumulate(), self._each(store))
            return
        count = self._lines * parts
        partials = self._room_for_partials(count)
        keep = self._each(f"{{kept}}[line * {parts} + part] = {{a}};", partials, count)
        yield function(self._length, parts, self._accumulate(), keep)
        gather = self._each(f"{{a}} = {{a}}.then({{kept}}[line * {parts} + at]);", partials, count)
        yield function(parts, 1, gather, self._each(store))
