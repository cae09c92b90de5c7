"""Copies a small operand, which a loop would gather again and again, into the loop's own order."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gradwire.lowering.kernels import Access, Buffer, Kernel, Store, coalesced, row_major

_FEWEST_USES = 16
_FEWEST_POINTS = 1 << 12


def _with_copies(kernel: Kernel, buffers: list[Buffer]) -> Iterator[Kernel]:
    """The loop's order is that of the axis along which its large operands are contiguous."""
    loads = [
        (at, one.access) for at, one in enumerate(kernel.body) if one.op == "load" and one.access
    ]
    large = [access.strides for _, access in loads if all(access.strides)]
    axes = [n for n in range(len(kernel.shape)) if large and all(one[n] == 1 for one in large)]
    body = list(kernel.body)
    for at, access in loads if len(axes) == 1 and kernel.size >= _FEWEST_POINTS else ():
        (axis,), one = axes, body[at]
        shape = [n if stride else 1 for n, stride in zip(kernel.shape, access.strides, strict=True)]
        if abs(access.strides[axis]) > 1 and math.prod(shape) * _FEWEST_USES <= kernel.size:
            others = row_major((*shape[:axis], *shape[axis + 1 :]), shape[axis])
            place = Access(len(buffers), 0, (*others[:axis], 1, *others[axis:]))
            buffers.append(Buffer(one.dtype, math.prod(shape)))
            yield coalesced(Kernel(tuple(shape), (one,), (Store("set", (0,), place),)))
            body[at] = one._replace(access=place)
    yield replace(kernel, body=tuple(body))


def copy_reused(kernels: Sequence[Kernel], buffers: list[Buffer]) -> list[Kernel]:
    return [
        one
        for kernel in kernels
        for one in ([kernel] if kernel.product else _with_copies(kernel, buffers))
    ]
