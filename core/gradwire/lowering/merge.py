"""Joins kernels that loop over the same points, and drops the stores that this leaves unread."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from gradwire.lowering.kernels import SCANS, Body, Instruction, Kernel, coalesced, reshaped
from gradwire.lowering.roots import MAX_FUSED_NODES

_WINDOW = 24  # How far back to look for a partner, which keeps the search linear.
_MAX_STREAMS = 24
_NARROW = 16


def _depends(later: Kernel, earlier: Kernel) -> bool:
    touched = later.buffers_read() | later.buffers_written()
    return not touched.isdisjoint(earlier.buffers_written())


def _aligned(first: Kernel, second: Kernel) -> tuple[Kernel, Kernel] | None:
    """Give both the same loops, if they may share them."""
    if any(s.combine in (*SCANS, "scatter") for kernel in (first, second) for s in kernel.stores):
        return None
    consumes = not second.buffers_read().isdisjoint(first.buffers_written())
    if second.product or (first.product and not (second.is_map and consumes)):
        return None
    if not (_depends(second, first) or first.buffers_read() & second.buffers_read()):
        return None
    if second.is_map and (other := reshaped(second, first.shape)):
        return first, other
    if first.is_map and (other := reshaped(first, second.shape)):
        return other, second
    return (first, second) if (first.shape, first.axes) == (second.shape, second.axes) else None


def _joined(first: Kernel, second: Kernel) -> Kernel | None:
    if first.size != second.size or len(first.body) + len(second.body) > 2 * MAX_FUSED_NODES:
        return None
    if not (pair := _aligned(first, second)):
        return None
    first, second = pair
    written = first.buffers_written()
    streams = (a for a in second.reads() if a.buffer not in written and all(a.strides[-2:]))
    if first.product and first.shape[-1] < _NARROW and any(streams):
        return None  # Other whole operands are quicker to walk flat than in short rows.
    at_hand = {store.access: store.args[0] for store in first.stores if store.combine == "set"}
    body, numbers = Body(first.body), list[int]()
    for one in second.body:
        if one.access and one.access.buffer in written:
            if one.op != "load" or one.access not in at_hand:
                return None
            numbers.append(at_hand[one.access])
        else:
            numbers.append(body.add(one._replace(args=tuple(numbers[n] for n in one.args))))
    stores = [store._replace(args=tuple(numbers[n] for n in store.args)) for store in second.stores]
    kernel = replace(
        first, body=body.finish(), stores=(*first.stores, *stores), axes=first.axes or second.axes
    )
    # Pieces of one buffer may be written together, but not while it is read.
    if kernel.buffers_read() & kernel.buffers_written() or len(kernel.accesses()) > _MAX_STREAMS:
        return None
    return kernel


def _append(kernels: list[Kernel], kernel: Kernel) -> None:
    for at in range(len(kernels) - 1, max(len(kernels) - _WINDOW, 0) - 1, -1):
        if not (joined := _joined(kernels[at], kernel)):
            continue
        between = kernels[at + 1 :]
        if not any(_depends(other, kernels[at]) for other in between):
            del kernels[at]
            return _append(kernels, joined)
        if not any(_depends(kernel, other) for other in between):
            kernels[at] = joined
            return None
    return kernels.append(kernel)


def _pruned(kernel: Kernel, needed: Collection[int]) -> Kernel:
    stores = [store for store in kernel.stores if store.access.buffer in needed]
    live = {n for store in stores for n in store.args}
    for number, one in reversed(list(enumerate(kernel.body))):
        if number in live or one.op == "require":
            live.update((number, *one.args))
    renumber = {old: new for new, old in enumerate(sorted(live))}

    def moved(one: Instruction) -> Instruction:
        return one._replace(args=tuple(renumber[n] for n in one.args))

    return replace(
        kernel,
        body=tuple(moved(kernel.body[number]) for number in renumber),
        stores=tuple(s._replace(args=tuple(renumber[n] for n in s.args)) for s in stores),
        axes=kernel.axes if any(store.combine != "set" for store in stores) else (),
    )


def merge(kernels: Sequence[Kernel], outputs: Collection[int]) -> list[Kernel]:
    joined: list[Kernel] = []
    for kernel in kernels:
        _append(joined, kernel if kernel.product else coalesced(kernel))
    needed, kept = set(outputs), []
    for kernel in reversed(joined):
        if (kernel := _pruned(kernel, needed)).body:
            needed |= kernel.buffers_read()
            kept.append(coalesced(kernel))
    return kept[::-1]
