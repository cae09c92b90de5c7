"""Joins short rows, which would leave vectors half empty, by repeating the rows that they share."""

from collections.abc import Iterator, Sequence

from gradwire.lowering.kernels import Access, Buffer, Kernel, Stage, Store, coalesced

_JOINED = 64  # Rows. So many are a whole number of vectors.
_FEWEST_ROWS = 4 * _JOINED
_LONGEST_ROW = 47


def _joined(kernel: Kernel, buffers: list[Buffer]) -> Iterator[Kernel]:
    rows, width = kernel.shape
    repeated: dict[Access, int] = {}
    for one in kernel.body:
        if one.access and one.access.strides == (0, 1):
            repeated[one.access] = len(buffers)
            store = Store("set", (0,), Access(len(buffers), 0, (width, 1)))
            buffers.append(Buffer(one.dtype, _JOINED * width))
            yield Kernel((_JOINED, width), (one,), (store,))

    def part(first: int, count: int, joined: int) -> Kernel:
        def moved(access: Access) -> Access:
            if access in repeated:
                return Access(repeated[access], 0, (0, 1))
            down, across = access.strides
            return Access(access.buffer, access.offset + first * down, (joined * down, across))

        return coalesced(kernel.remapped(moved, shape=(count, joined * width)))

    yield part(0, rows // _JOINED, _JOINED)
    if rest := rows % _JOINED:
        yield part(rows - rest, 1, rest)


def _has_short_rows(kernel: Kernel) -> bool:
    if not kernel.is_map or len(kernel.shape) != 2:
        return False
    rows, width = kernel.shape
    layouts = {(width, 1), (0, 1), (0, 0)}
    return (
        rows >= _FEWEST_ROWS
        and width <= _LONGEST_ROW
        and width % 16 != 0
        and all(one.op == "load" for one in kernel.body if one.access)
        and all(access.strides in layouts for access in kernel.accesses())
    )


def with_long_rows(stages: Sequence[Stage], buffers: list[Buffer]) -> list[Stage]:
    """Only a kernel that is a stage by itself is rewritten."""
    found: list[Stage] = []
    for stage in stages:
        if len(stage.kernels) == 1 and _has_short_rows(stage.kernels[0]):
            found += [Stage([kernel]) for kernel in _joined(stage.kernels[0], buffers)]
        else:
            found.append(stage)
    return found
