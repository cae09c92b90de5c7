"""The function that a kernel is printed into: its buffers, its loops and its vector accesses."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gradwire.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, UINT8, DType
from gradwire.lowering.kernels import NO_BUFFER, Access, Buffer, Kernel
from gradwire.lowering.schedule import aligned
from gradwire.native.builder import Function, Module, Variable
from gradwire.native.values import BIT, F32, F64, I32, I64, POINTER, U8, U16, Index, Type, Value

# float16 is only moved and converted, so it travels as its bits.
TYPES = {BOOL: BIT, UINT8: U8, INT32: I32, INT64: I64, FLOAT16: U16, FLOAT32: F32, FLOAT64: F64}
LARGEST_SHUFFLED_STRIDE = 4
ENOUGH_PARTS = 16
LINE_BYTES = 64
_POLLED_WORK = 1 << 21


def stored_type(dtype: DType) -> Type:
    return U8 if dtype == BOOL else TYPES[dtype]


def poll(stop: Value) -> None:
    """Return 1 if the stop flag is set."""
    stop.function.finish_if(stop.function.value(f"load volatile i8, {stop}", U8).ne(0), 1)


class Share(NamedTuple):
    """The indices of a loop that one call does."""

    low: Value
    high: Value

    def holds(self, index: int) -> Value:
        return (self.low <= index) & (self.high > index)


@dataclass(frozen=True)
class Point:
    """A place in a kernel's loops: a vector of `lanes` along `axis`, of which `active` exist."""

    indices: Mapping[int, Index] = field(default_factory=dict)
    axis: int | None = None
    lanes: int = 1
    active: int = 1

    def at(self, axis: int, index: Index) -> "Point":
        return replace(self, indices={**self.indices, axis: index})

    def along(self, axis: int, index: Index, lanes: int, active: int) -> "Point":
        return Point({**self.indices, axis: index}, axis, lanes if active > 1 else 1, active)

    def stride(self, access: Access) -> int:
        return access.strides[self.axis] if self.axis is not None and self.lanes > 1 else 0


class Frame:
    """If `may_share`, the printer may cut one loop into parts, of which a call does only some."""

    def __init__(
        self, module: Module, kernel: Kernel, buffers: Sequence[Buffer], may_share: bool
    ) -> None:
        numbers = (access.buffer for access in kernel.accesses() if access.buffer != NO_BUFFER)
        self.parameters = list(dict.fromkeys(numbers))
        types = [I64] * 3 + [POINTER] * (2 + len(self.parameters))
        self.function = Function(module, types, I32, disjoint=True)
        self._turn, self._first, self._end = self.function.parameters[:3]
        self._stop, self._scratch, *pointers = self.function.parameters[3:]
        self._buffers = {
            number: (pointer, buffers[number].dtype)
            for number, pointer in zip(self.parameters, pointers, strict=True)
        }
        self._sizes = {number: buffers[number].size for number in self.parameters}
        self.target = module.target
        self.scratch_bytes, self.may_share, self.parts = 0, may_share, 1
        self.fault = Variable(self.function.constant(BIT, 0))

    def finish(self) -> None:
        self.function.finish(self.fault.get().to(I32))
        self._name = self.function.module.define(self.function)

    def call(
        self, turn: Index, first: Index, end: Index, stop: Value, own: Value, buffers: list[Value]
    ) -> None:
        """Print a call of the finished kernel. The caller returns at once after a fault."""
        caller = stop.function
        numbers = map(caller.index, (turn, first, end))
        status = caller.call(self._name, I32, *numbers, stop, own, *buffers)
        caller.finish_if(status.ne(0), status)

    def share(self, total: int, grain: int) -> Share | None:
        """Cut `total` indices into parts of `grain`, and give those that this call is to do."""
        if not self.may_share or total <= grain:
            return None
        self.may_share, self.parts = False, -(-total // grain)
        return Share(self._first * grain, (self._end * grain).at_most(total))

    def dtype(self, access: Access) -> DType:
        return self._buffers[access.buffer][1]

    def buffer_at(self, pointer: Value, dtype: DType) -> int:
        """Name some memory, so that accesses can refer to it."""
        number = NO_BUFFER - 1 - len(self._buffers)
        self._buffers[number] = (pointer, dtype)
        return number

    def scratch(self, size: int) -> Value:
        start, self.scratch_bytes = self.scratch_bytes, self.scratch_bytes + aligned(size)
        return self._scratch.offset(start)

    def blocks(
        self, total: int, size: int, work: int = 0, start: int = 0, share: Share | None = None
    ) -> Iterator[tuple[Index, int]]:
        """Loop from `start` to `total` in blocks, giving each one's start and length.

        The caller's loop body is printed once for the whole blocks and once for the rest. A loop
        with much `work` under it watches the stop flag. A `share` must begin where a block does.
        """
        end = total - (total - start) % size
        if end - start == size and not share:
            yield start, size
        elif end > start:
            low, high = (
                (share.low.at_least(start), share.high.at_most(end)) if share else (start, end)
            )
            with self.function.loop(high, size, low) as index:
                if work > _POLLED_WORK:
                    poll(self._stop)
                yield index, size
        if end < total:
            with self.function.when(share.holds(end)) if share else nullcontext():
                yield end, total - end

    def position(self, access: Access, point: Point) -> Index:
        terms = [
            (self._turn, access.advance),
            *((i, access.strides[axis]) for axis, i in point.indices.items()),
        ]
        fixed = sum(index * stride for index, stride in terms if isinstance(index, int))
        moving = [index * stride for index, stride in terms if stride and isinstance(index, Value)]
        return (
            sum(moving[1:], moving[0]) + (access.offset + fixed)
            if moving
            else access.offset + fixed
        )

    def address(self, access: Access, point: Point, lookup: Value | None = None) -> Value:
        pointer, dtype = self._buffers[access.buffer]
        pointer = pointer.offset(self.position(access, point), stored_type(dtype))
        return pointer.offset(lookup * access.step, stored_type(dtype)) if lookup else pointer

    def prefetch(self, address: Value) -> None:
        """Fetch into L2. It never faults, wherever the address points."""
        for_reading, into_l2, as_data = (self.function.constant(I32, n) for n in (0, 2, 1))
        self.function.run("llvm.prefetch.p0", address, for_reading, into_l2, as_data)

    def mask(self, point: Point) -> Value | None:
        return self._mask([lane < point.active for lane in range(point.lanes)])

    def _mask(self, wanted: Sequence[bool]) -> Value | None:
        return None if all(wanted) else self.function.vector(BIT, wanted)

    def steps(self, point: Point, stride: int, type: Type = I64) -> Value:
        return self.function.vector(type, [lane * stride for lane in range(point.lanes)])

    def load(self, access: Access, point: Point, lookup: Value | None = None) -> Value:
        """Give a scalar where every lane would read the same element."""
        dtype, stride, lanes = self.dtype(access), point.stride(access), point.lanes
        type, address = stored_type(dtype), self.address(access, point, lookup)
        if address.lanes > 1 or abs(stride) > LARGEST_SHUFFLED_STRIDE:
            value = address.offset(self.steps(point, stride), type).load(
                type, lanes, self.mask(point)
            )
        elif stride == 0:
            value = address.load(type)
        else:
            # Where the buffer is made of whole groups, their members can share one load.
            measures = (
                self._sizes.get(access.buffer, 1),
                *access.strides,
                access.step,
                access.advance,
            )
            grouped = stride > 1 and all(n % stride == 0 for n in measures)
            first = -(access.offset % stride) if grouped else min(0, stride * (lanes - 1))
            picks = [lane * stride - first for lane in range(lanes)]
            low, high = sorted((picks[0], picks[point.active - 1]))
            low, high = (0, stride * point.active - 1) if grouped else (low, high)
            width = 1 << (abs(stride) * lanes - 1).bit_length()
            mask = self._mask([low <= place <= high for place in range(width)])
            value = address.offset(first, type).load(type, width, mask)
            value = value if stride == 1 else value.shuffle(picks)
        return value.ne(0) if dtype == BOOL else value

    def store(self, access: Access, point: Point, *values: Value) -> None:
        """Several values go to neighbouring elements, as a complex number's parts do."""
        type, stride = stored_type(self.dtype(access)), point.stride(access)
        address, lanes = self.address(access, point), point.lanes
        parts = [value.to(type).spread(lanes) for value in values]
        if lanes > 1 and stride == -1 and len(parts) == 1:
            mask = self._mask([lane >= lanes - point.active for lane in range(lanes)])
            address.offset(1 - lanes, type).store(parts[0].shuffle(range(lanes)[::-1]), mask)
        elif lanes > 1 and stride == len(parts):
            while len(parts) > 1:
                pairs = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)
                parts = [a.shuffle(range(2 * a.lanes), b) for a, b in pairs]
            width = parts[0].lanes
            picks = [place % stride * lanes + place // stride % lanes for place in range(width)]
            mask = self._mask([place < stride * point.active for place in range(width)])
            address.store(parts[0].shuffle(picks) if stride > 1 else parts[0], mask)
        else:
            for lane in range(point.active):
                for number, part in enumerate(parts):
                    address.offset(lane * stride + number, type).store(part.lane(lane))
