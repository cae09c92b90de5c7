"""The lowered form: kernels are loops of scalar instructions over strided buffers."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from gradwire.dtypes import DType, Shape

NO_BUFFER = -1  # An access whose address is itself the value: a range of numbers.
SCANS = ("cumsum", "cumprod", "recurrence")


class Access(NamedTuple):
    """Where each point of a kernel's loops lies in a buffer, counted in elements."""

    buffer: int
    offset: int
    strides: Shape
    step: int = 0  # For each unit of a looked-up index, or along a product's inner axis.
    advance: int = 0  # For each turn of the stage that the kernel is in.


class Instruction(NamedTuple):
    """`op` is an elementwise primitive's name, or constant, load, iota, take or product."""

    op: str
    dtype: DType
    args: tuple[int, ...] = ()
    access: Access | None = None
    detail: Any = None  # A constant's bytes, or the fallback of a failed requirement.


class Store(NamedTuple):
    """`combine` is set, scatter, a scan, or the reduction that runs along the kernel's `axes`."""

    combine: str
    args: tuple[int, ...]
    access: Access
    is_rough: bool = False  # A sum whose terms may be added a few at a time in their own type.


class View(NamedTuple):
    """Elements of a buffer, which a row-major copy of them would hold in the order of `axes`."""

    offset: int
    axes: tuple[tuple[int, int], ...]  # Each one's size and stride.

    def run(self, step: int) -> tuple[int, int]:
        """The axis along which the copy moves by `step`, or (0, 0) if there is none."""
        sizes = [size for size, _ in self.axes]
        return dict(zip(row_major(tuple(sizes)), self.axes, strict=True)).get(step, (0, 0))


class Product(NamedTuple):
    a: Access
    b: Access
    depth: int
    dtype: DType
    panel: int = 0  # If not 0, `b` lies packed as [panels, depth, panel].
    view: View | None = None  # If given, `a` walks a copy of this view, which is never made.

    @property
    def run(self) -> tuple[int, int]:
        """For how long `a` moves in even steps along the depth, and their size."""
        return self.view.run(self.a.step) if self.view else (self.depth, self.a.step)


@dataclass(frozen=True)
class Kernel:
    shape: Shape
    body: tuple[Instruction, ...]
    stores: tuple[Store, ...]
    axes: Shape = ()
    product: Product | None = None  # Then `shape` ends in its rows and columns.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_map(self) -> bool:
        return not self.product and all(store.combine == "set" for store in self.stores)

    def reads(self) -> Iterator[Access]:
        yield from (one.access for one in self.body if one.access)
        if self.product:
            yield from (self.product.a, self.product.b)

    def accesses(self) -> list[Access]:
        return [*self.reads(), *(store.access for store in self.stores)]

    def buffers_read(self) -> set[int]:
        return {access.buffer for access in self.reads()} - {NO_BUFFER}

    def buffers_written(self) -> set[int]:
        return {store.access.buffer for store in self.stores}

    def remapped(self, change: Callable[[Access], Access], **fields: Any) -> "Kernel":
        product = self.product
        return replace(
            self,
            body=tuple(i._replace(access=change(i.access)) if i.access else i for i in self.body),
            stores=tuple(store._replace(access=change(store.access)) for store in self.stores),
            product=product and product._replace(a=change(product.a), b=change(product.b)),
            **fields,
        )


class Buffer(NamedTuple):
    dtype: DType  # Never complex: the parts are numbers side by side.
    size: int


class Stage(NamedTuple):
    """Kernels that run in order, `turns` times over, each time on the next rows."""

    kernels: Sequence[Kernel]
    turns: int = 1
    private: frozenset[int] = frozenset()  # Buffers that hold nothing from one turn to the next.


@dataclass
class Schedule:
    buffers: list[Buffer]
    arguments: list[int]  # The buffers that the caller owns: the inputs, then the outputs.
    stages: list[Stage]
    offsets: dict[int, int] = field(default_factory=dict)  # Of the others, in the arena.
    arena_bytes: int = 0


class Body:
    """Collects instructions, each only once."""

    def __init__(self, instructions: Sequence[Instruction] = ()) -> None:
        self._numbers = {one: number for number, one in enumerate(instructions)}

    def add(self, instruction: Instruction) -> int:
        return self._numbers.setdefault(instruction, len(self._numbers))

    def finish(self) -> tuple[Instruction, ...]:
        return tuple(self._numbers)


def copying(shape: Shape, dtype: DType, source: Access, target: Access) -> Kernel:
    return Kernel(
        shape, (Instruction("load", dtype, access=source),), (Store("set", (0,), target),)
    )


def row_major(shape: Shape, unit: int = 1) -> Shape:
    """Axes of size 1 get a stride of 0, so that equal layouts compare equal."""
    return tuple(
        unit * math.prod(shape[axis + 1 :]) if size > 1 else 0 for axis, size in enumerate(shape)
    )


def restrided(strides: Shape, shape: Shape, new_shape: Shape) -> Shape | None:
    """The strides that walk the same elements in the same order, if any do."""
    runs: list[list[int]] = []  # [size, stride], innermost last.
    for size, stride in zip(shape, strides, strict=True):
        if size > 1 and runs and runs[-1][1] == stride * size:
            runs[-1] = [runs[-1][0] * size, stride]
        elif size > 1:
            runs.append([size, stride])
    result = []
    for size in reversed(new_shape):
        if size == 1:
            result.append(0)
            continue
        left, stride = runs.pop()
        if left % size:
            return None
        result.append(stride)
        if left > size:
            runs.append([left // size, stride * size])
    return tuple(reversed(result))


def reshaped(kernel: Kernel, shape: Shape, **fields: Any) -> Kernel | None:
    strides = {
        access.strides: restrided(access.strides, kernel.shape, shape)
        for access in kernel.accesses()
    }
    if None in strides.values():
        return None
    return kernel.remapped(
        lambda access: access._replace(strides=strides[access.strides] or ()), shape=shape, **fields
    )


def coalesced(kernel: Kernel) -> Kernel:
    """Drop the axes of size 1, and join neighbours that every access walks as one."""
    accesses = kernel.accesses()
    rank = len(kernel.shape) - bool(kernel.product)
    groups: list[list[int]] = []
    for axis in (axis for axis in range(rank) if kernel.shape[axis] > 1):
        outer = groups[-1][-1] if groups else None
        if (
            outer is not None
            and (outer in kernel.axes) == (axis in kernel.axes)
            and all(a.strides[outer] == a.strides[axis] * kernel.shape[axis] for a in accesses)
        ):
            groups[-1].append(axis)
        else:
            groups.append([axis])
    shape = [math.prod(kernel.shape[axis] for axis in group) for group in groups]
    if kernel.product:
        has_rows = groups and kernel.product.b.strides[groups[-1][-1]] == 0
        shape += [kernel.shape[-1]] if has_rows else [1, kernel.shape[-1]]
    axes = tuple(at for at, group in enumerate(groups) if group[0] in kernel.axes)
    result = reshaped(kernel, tuple(shape), axes=axes)
    assert result
    return result
