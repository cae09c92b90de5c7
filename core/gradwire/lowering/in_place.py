"""Makes a graph's first outputs overwrite its first inputs, as a training step's do."""

from gradwire.lowering.kernels import Access, Buffer, Instruction, Kernel, copying


def _can_overwrite(writer: Kernel, old: int, new: int) -> bool:
    """Each point may read only the element that it replaces."""
    stores = [store for store in writer.stores if store.access.buffer == new]
    if len(stores) != 1 or stores[0].combine != "set":
        return False
    own = Instruction(
        "load", writer.body[stores[0].args[0]].dtype, access=stores[0].access._replace(buffer=old)
    )
    in_product = writer.product and old in (writer.product.a.buffer, writer.product.b.buffer)
    return not in_product and all(
        one == own for one in writer.body if one.access and one.access.buffer == old
    )


def _overwrite(kernels: list[Kernel], old: int, new: int) -> bool:
    writers = [at for at, kernel in enumerate(kernels) if new in kernel.buffers_written()]
    if len(writers) != 1 or not _can_overwrite(writer := kernels[writers[0]], old, new):
        return False
    later = kernels[writers[0] + 1 :]
    readers = [at for at, kernel in enumerate(later) if old in kernel.buffers_read()]
    if readers:  # The writer must wait for them, which it can if they need nothing of it.
        passed = later[: readers[-1] + 1]
        mine, needed = writer.buffers_written(), writer.buffers_read()
        if any(
            mine & kernel.buffers_read() or (mine | needed) & kernel.buffers_written()
            for kernel in passed
        ):
            return False
        kernels.insert(writers[0] + len(passed), kernels.pop(writers[0]))
    for at, kernel in enumerate(kernels):
        if new in kernel.buffers_read() | kernel.buffers_written():
            kernels[at] = kernel.remapped(
                lambda a: a._replace(buffer=old) if a.buffer == new else a
            )
    return True


def write_in_place(
    kernels: list[Kernel], pairs: list[tuple[int, int]], buffers: list[Buffer]
) -> None:
    """`pairs` are (input, output) buffers. An output that cannot overwrite is copied back."""
    copies = []
    for old, new in pairs:
        dtype, size = buffers[old]
        if size and not _overwrite(kernels, old, new):
            copies.append(copying((size,), dtype, Access(new, 0, (1,)), Access(old, 0, (1,))))
    kernels += copies
