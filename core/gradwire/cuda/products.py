"""Turns a product's kernel into one cuBLAS call, with plain kernels before and after it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from gradwire.dtypes import DType, Shape
from gradwire.lowering.kernels import (
    Access,
    Buffer,
    Instruction,
    Kernel,
    Store,
    coalesced,
    copying,
    restrided,
    row_major,
)

_LARGEST_SIZE = 2**31 - 1  # cuBLAS takes sizes as ints.


class Matrices(NamedTuple):
    """Where a batch of matrices lies, counted in elements."""

    buffer: int
    offset: int
    is_by_columns: bool
    leading: int  # From one row to the next, or one column.
    apart: int


class Gemm(NamedTuple):
    """c = a @ b, where c lies by rows."""

    dtype: DType
    batch: int
    rows: int
    columns: int
    depth: int
    a: Matrices
    b: Matrices
    c: Matrices


def _as_matrices(access: Access, shape: Shape) -> Matrices | None:
    """Describe the layout as cuBLAS does, if it can."""
    (*batch, rows, columns), (*_, down, across) = shape, access.strides
    apart = restrided(access.strides[:-2], tuple(batch), (math.prod(batch),))
    if apart is None or apart[0] < 0:
        return None
    ways = ((False, rows, down, columns, across), (True, columns, across, rows, down))
    for is_by_columns, lines, leading, length, step in ways:
        leading = leading if lines > 1 else length
        if (length == 1 or step == 1) and length <= leading <= _LARGEST_SIZE:
            return Matrices(access.buffer, access.offset, is_by_columns, leading, apart[0])
    return None


def _operand(
    access: Access, shape: Shape, dtype: DType, scratch: Callable[[Buffer], int]
) -> tuple[list[Kernel], Matrices]:
    """Give the copy that must be made first, if any, and where the matrices then lie."""
    if found := _as_matrices(access, shape):
        return [], found
    if not any(access.strides[:-2]):  # One matrix serves the whole batch.
        access, shape = access._replace(strides=access.strides[-2:]), shape[-2:]
    packed = Access(scratch(Buffer(dtype, math.prod(shape))), 0, row_major(shape))
    found = _as_matrices(packed, shape)
    assert found
    return [coalesced(copying(shape, dtype, access, packed))], found


def expand_product(kernel: Kernel, scratch: Callable[[Buffer], int]) -> Iterator[Kernel | Gemm]:
    """Whatever is fused with the product, such as a bias and an activation, is the last kernel."""
    assert kernel.product
    a, b, depth, dtype, *_ = kernel.product
    *batch, rows, columns = shape = kernel.shape
    strides = row_major(shape)
    is_bare = len(kernel.body) == 1 and [s.access.strides for s in kernel.stores] == [strides]
    c = (
        kernel.stores[0].access
        if is_bare
        else Access(scratch(Buffer(dtype, kernel.size)), 0, strides)
    )

    if dtype.kind == "f" and max(math.prod(batch), rows, columns, depth) <= _LARGEST_SIZE:
        a = a._replace(strides=(*a.strides[:-1], a.step))
        b = b._replace(strides=(*b.strides[:-2], b.step, b.strides[-1]))
        first, left = _operand(a, (*batch, rows, depth), dtype, scratch)
        second, right = _operand(b, (*batch, depth, columns), dtype, scratch)
        result = Matrices(c.buffer, c.offset, False, columns, rows * columns)
        yield from (*first, *second)
        yield Gemm(dtype, math.prod(batch), rows, columns, depth, left, right, result)
    else:  # cuBLAS has no product of these integers, so it is a reduction.
        loads = [
            Instruction("load", dtype, access=x._replace(strides=(*x.strides, x.step)))
            for x in (a, b)
        ]
        store = Store("dot", (2,), c._replace(strides=(*strides, 0)))
        body = (*loads, Instruction("multiply", dtype, (0, 1)))
        yield Kernel((*shape, depth), body, (store,), (len(shape),))

    if not is_bare:
        load = Instruction("load", dtype, access=c)
        body = tuple(load if one.op == "product" else one for one in kernel.body)
        yield coalesced(replace(kernel, body=body, product=None))
