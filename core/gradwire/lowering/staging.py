"""Runs neighbouring kernels a few rows at a time, so that what they hand on stays in cache.

This is what fuses softmax, layer norm, the losses and attention, whose loops differ in shape.
"""

import math
from collections import Counter
from collections.abc import Sequence

from gradwire.lowering.kernels import NO_BUFFER, Access, Buffer, Kernel, Stage

_TURN_BYTES = 64 << 10  # What one turn should touch.
_LARGEST_ROW_BYTES = 512 << 10
_WORTH_STAGING_BYTES = 256 << 10
# A tall product with a small right operand, as a convolution is, may be cut between its rows.
_FEWEST_PRODUCT_ROWS = 48
_LARGEST_RIGHT_OPERAND_BYTES = 320 << 10
_LARGEST_IMAGE_BYTES = 16 << 20


def _is_one_product(kernel: Kernel) -> bool:
    return kernel.product is not None and len(kernel.shape) < 3


def _has_small_right_operand(kernel: Kernel) -> bool:
    assert kernel.product
    size = kernel.product.depth * kernel.shape[-1] * kernel.product.dtype.itemsize
    return size <= _LARGEST_RIGHT_OPERAND_BYTES


def _leading_size(kernel: Kernel) -> int:
    """Into how many independent parts the kernel's outermost loop can be cut."""
    scatters = any(store.combine == "scatter" for store in kernel.stores)
    if (
        not kernel.shape
        or 0 in kernel.axes
        or scatters
        or (kernel.product and kernel.product.view)
        or (_is_one_product(kernel) and not _has_small_right_operand(kernel))
    ):
        return 1
    return kernel.shape[0]


def _stays_in_row(kernel: Kernel, access: Access, rows: int, buffer: Buffer) -> bool:
    row_size, lead = buffer.size // rows, kernel.shape[0] // rows
    if access.step and not kernel.product:  # A looked-up index may point anywhere.
        return False
    sizes = (lead, *kernel.shape[1:], kernel.product.depth if kernel.product else 1)
    reaches = [(n - 1) * s for n, s in zip(sizes, (*access.strides, access.step), strict=True)]
    return (
        buffer.size == rows * row_size
        and access.strides[0] * lead == row_size
        and access.offset + sum(min(reach, 0) for reach in reaches) >= 0
        and access.offset + sum(max(reach, 0) for reach in reaches) < row_size
    )


def _row_bytes(kernels: Sequence[Kernel], rows: int, buffers: Sequence[Buffer]) -> int:
    walked = {a.buffer for kernel in kernels for a in kernel.accesses() if a.strides[0]}
    return sum(buffers[n].size * buffers[n].dtype.itemsize for n in walked - {NO_BUFFER}) // rows


def _rows_in_common(kernels: Sequence[Kernel], buffers: Sequence[Buffer]) -> int:
    """Into how many parts the kernels can be cut so that no part reads what another writes."""
    rows = math.gcd(*map(_leading_size, kernels))
    heights = [kernel.shape[0] // rows for kernel in kernels if _is_one_product(kernel)]
    most = _LARGEST_IMAGE_BYTES if heights else _LARGEST_ROW_BYTES
    is_too_thin = min(heights, default=_FEWEST_PRODUCT_ROWS) < _FEWEST_PRODUCT_ROWS
    if rows == 1 or is_too_thin or _row_bytes(kernels, rows, buffers) > most:
        return 1
    written = {number for kernel in kernels for number in kernel.buffers_written()}
    local = all(
        _stays_in_row(kernel, access, rows, buffers[access.buffer])
        for kernel in kernels
        for access in kernel.accesses()
        if access.buffer in written
    )
    return rows if local else 1


def _touched(kernel: Kernel) -> set[int]:
    return kernel.buffers_read() | kernel.buffers_written()


def _staged(kernels: list[Kernel], private: set[int], buffers: list[Buffer]) -> list[Stage]:
    rows = _rows_in_common(kernels, buffers) if len(kernels) > 1 else 1
    row_bytes = _row_bytes(kernels, rows, buffers) if rows > 1 else 0
    if rows * row_bytes < _WORTH_STAGING_BYTES:
        return [Stage([kernel]) for kernel in kernels]
    per_turn = 1 << max(_TURN_BYTES // max(row_bytes, 1), 1).bit_length() - 1
    per_turn = min(per_turn, rows)

    def cut(kernel: Kernel, first: int, count: int) -> Kernel:
        lead = kernel.shape[0] // rows

        def moved(access: Access) -> Access:
            row = 0 if access.buffer in private else access.strides[0] * lead
            return access._replace(offset=access.offset + first * row, advance=count * row)

        return kernel.remapped(moved, shape=(lead * count, *kernel.shape[1:]))

    for number in private:
        buffers[number] = buffers[number]._replace(size=buffers[number].size // rows * per_turn)
    turns, rest = divmod(rows, per_turn)
    stages = [Stage([cut(kernel, 0, per_turn) for kernel in kernels], turns, frozenset(private))]
    if rest:
        stages.append(Stage([cut(kernel, rows - rest, rest) for kernel in kernels]))
    return stages


def stage(
    kernels: Sequence[Kernel], arguments: Sequence[int], buffers: list[Buffer]
) -> list[Stage]:
    """Group the kernels, and shrink each buffer that only one group uses to one turn's rows."""
    groups: list[list[Kernel]] = []
    for kernel in kernels:
        if groups and len(groups[-1]) < 32 and _rows_in_common([*groups[-1], kernel], buffers) > 1:
            groups[-1].append(kernel)
        else:
            groups.append([kernel])
    touched = [set().union(*map(_touched, group)) for group in groups]
    users = Counter([*arguments, *(number for numbers in touched for number in numbers)])
    return [
        one
        for group, numbers in zip(groups, touched, strict=True)
        for one in _staged(group, {n for n in numbers if users[n] == 1}, buffers)
    ]
