"""Lowers a graph, and plans where its temporary buffers lie."""

import bisect

import numpy as np

from gradwire.dtypes import Array
from gradwire.graph import Graph
from gradwire.lowering.in_place import write_in_place
from gradwire.lowering.kernels import Schedule, Stage
from gradwire.lowering.long_rows import with_long_rows
from gradwire.lowering.merge import merge
from gradwire.lowering.pieces import cut_reductions
from gradwire.lowering.reused import copy_reused
from gradwire.lowering.staging import stage
from gradwire.lowering.translate import Translation

ALIGNMENT = 64


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def aligned_copy(array: Array) -> Array:
    space = np.empty(array.nbytes + ALIGNMENT, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, space, -space.ctypes.data % ALIGNMENT)
    copy[...] = array
    return copy


def lower(graph: Graph, carried: int = 0, staged: bool = True, narrow: bool = False) -> Schedule:
    """The first `carried` outputs are written over the first inputs, and are not arguments.

    `staged` suits a few cores with caches. Without it, each kernel is whole and plain.
    `narrow` says that few registers keep a product's tiles narrow.
    """
    translation = Translation(graph, reads_views=staged)
    buffers, count = translation.buffers, len(graph.inputs)
    inputs, outputs = translation.arguments[:count], translation.arguments[count:]
    kernels = merge(translation.kernels, outputs)
    write_in_place(kernels, list(zip(inputs, outputs[:carried], strict=False)), buffers)
    arguments = inputs + outputs[carried:]
    if staged:
        kernels = cut_reductions(copy_reused(kernels, buffers, narrow), buffers)
        stages = with_long_rows(stage(kernels, arguments, buffers), buffers)
    else:
        stages = [Stage([one]) for one in kernels]
    schedule = Schedule(buffers, arguments, stages)
    _plan_arena(schedule)
    return schedule


def _plan_arena(schedule: Schedule) -> None:
    """Give each temporary the first gap that fits, from its first stage to its last."""
    uses = [
        {n for kernel in one.kernels for n in kernel.buffers_read() | kernel.buffers_written()}
        - set(schedule.arguments)
        for one in schedule.stages
    ]
    last_use = {number: at for at, numbers in enumerate(uses) for number in numbers}
    live: list[tuple[int, int, int]] = []  # (start, end, buffer), in address order.
    for at, numbers in enumerate(uses):
        for number in sorted(numbers - schedule.offsets.keys()):
            buffer, start = schedule.buffers[number], 0
            size = aligned(buffer.size * buffer.dtype.itemsize)
            for other_start, other_end, _ in live:
                if start + size <= other_start:
                    break
                start = other_end
            bisect.insort(live, (start, start + size, number))
            schedule.offsets[number] = start
            schedule.arena_bytes = max(schedule.arena_bytes, start + size)
        live = [span for span in live if last_use[span[2]] > at]
