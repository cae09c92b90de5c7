"""Copies an operand, which a kernel would gather again and again, into the kernel's own order."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gradwire.lowering.kernels import Access, Buffer, Kernel, coalesced, copying, row_major

_FEWEST_USES = 16
_FEWEST_POINTS = 1 << 12
_NEAR_BYTES, _WIDE_BYTES = 256 << 10, 512
_LARGEST_COPY_BYTES = 64 << 20  # A plan's cost does not count it.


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
            yield coalesced(copying(tuple(shape), one.dtype, access, place))
            body[at] = one._replace(access=place)
    yield replace(kernel, body=tuple(body))


def _with_left_in_rows(kernel: Kernel, buffers: list[Buffer]) -> Iterator[Kernel]:
    """Narrow tiles do too little with each element of a transposed `a` to hide its cache miss."""
    product = kernel.product
    assert product
    a, depth, dtype, (*outer, columns) = product.a, product.depth, product.dtype, kernel.shape
    is_far = a.strides[-2] == 1 and depth * a.step * dtype.itemsize > _NEAR_BYTES
    shape = (*(n if stride else 1 for n, stride in zip(outer, a.strides, strict=False)), depth)
    fits = math.prod(shape) * dtype.itemsize <= _LARGEST_COPY_BYTES
    if is_far and fits and columns * dtype.itemsize >= _WIDE_BYTES and not product.view:
        place = Access(len(buffers), 0, row_major(shape))
        buffers.append(Buffer(dtype, math.prod(shape)))
        source = Access(a.buffer, a.offset, (*a.strides[:-1], a.step))
        yield coalesced(copying(shape, dtype, source, place))
        a = place._replace(strides=(*place.strides[:-1], 0), step=1)
    yield replace(kernel, product=product._replace(a=a))


def copy_reused(kernels: Sequence[Kernel], buffers: list[Buffer], narrow: bool) -> list[Kernel]:
    result: list[Kernel] = []
    for kernel in kernels:
        if not kernel.product:
            result += _with_copies(kernel, buffers)
        else:
            result += _with_left_in_rows(kernel, buffers) if narrow else [kernel]
    return result
