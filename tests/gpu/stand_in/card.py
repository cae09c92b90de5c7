"""A pretended card. Work waits in its stream until something synchronises, as on a real one."""

import ctypes
import os
import threading
import weakref
from collections import Counter
from pathlib import Path

import cupy
import numpy as np
from cupy.cuda.runtime import CUDARuntimeError

from tests.gpu.stand_in.kernels import host_kernels

INVALID_DEVICE, NO_DEVICE, ILLEGAL_ADDRESS, CAPTURE_UNSUPPORTED = 101, 100, 700, 900
CARDS = ["0", "1"]


class Memory:
    """The allocations that are alive."""

    def __init__(self):
        self.spans = {}

    def add(self, array):
        if id(array) not in self.spans:
            self.spans[id(array)] = np.lib.array_utils.byte_bounds(array)
            weakref.finalize(array, self.spans.pop, id(array))

    def holds(self, address, size=0):
        return any(low <= address <= high - size for low, high in self.spans.copy().values())

    @property
    def used(self):
        return sum(high - low for low, high in self.spans.copy().values())


class Card:
    def __init__(self):
        self.memory, self.pinned, self.capacity = Memory(), Memory(), 8 << 30
        self.counts = Counter()  # What tests may ask about.
        self.streams, self.local = weakref.WeakValueDictionary(), threading.local()
        self.running, self.is_lost = threading.RLock(), False

    @property
    def stream(self):
        stack = getattr(self.local, "streams", None)
        assert stack, "work was put on the default stream, which no lane waits for"
        return stack[-1]

    def check(self):
        """A test makes the file that STAND_IN_FAILURE names, and one process loses its context."""
        if (path := os.environ.get("STAND_IN_FAILURE")) and Path(path).exists():
            Path(path).unlink()
            self.is_lost = True
        if self.is_lost:
            raise CUDARuntimeError(ILLEGAL_ADDRESS)

    def reserve(self, size):
        if size > self.capacity - self.memory.used:
            raise cupy.cuda.memory.OutOfMemoryError(size, self.memory.used)

    def properties(self, number):
        listed = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(CARDS)).split(",")
        visible = [card for card in listed if card in CARDS]
        if number >= len(visible):
            raise CUDARuntimeError(INVALID_DEVICE if visible else NO_DEVICE)
        name = f"Stand-in {visible[number]}".encode()
        return {"name": name, "totalGlobalMem": self.capacity, "major": 9, "minor": 0}


CARD = Card()


class Stream:
    def __init__(self, non_blocking):
        self.ptr, self.queue, self.captured = id(self), [], None
        CARD.streams[self.ptr] = self

    def __enter__(self):
        CARD.local.streams = [*getattr(CARD.local, "streams", []), self]
        return self

    def __exit__(self, *error):
        CARD.local.streams.pop()

    def put(self, work):
        CARD.check()
        (self.queue if self.captured is None else self.captured).append(work)

    def synchronize(self):
        CARD.check()
        if self.captured is not None:
            raise CUDARuntimeError(CAPTURE_UNSUPPORTED)
        with CARD.running:
            while self.queue:
                self.queue.pop(0)()

    def begin_capture(self):
        assert self.captured is None
        self.captured = []

    def end_capture(self):
        graph, self.captured = Graph(self.captured), None
        return graph


class Graph:
    def __init__(self, work):
        self.work = work

    def launch(self, stream):
        CARD.counts["replays"] += 1
        for work in self.work:
            stream.put(work)


class Module:
    def load(self, cubin):
        self.kernels = host_kernels(cubin.decode())

    def get_function(self, name):
        kernel = self.kernels[name]

        def launch(grid, block, args):
            assert type(grid) is type(block) is tuple
            assert [type(x) for x in args] == [np.uint64] * kernel.count
            assert 0 < grid[0] < 1 << 31 and 0 < grid[1] < 1 << 16
            pointers = [int(x) for x in args]

            def run():
                assert all(not x or CARD.memory.holds(x) for x in pointers), "not device memory"
                kernel.run(grid, *block, pointers)

            CARD.counts["launches"] += 1
            CARD.stream.put(run)

        return launch


def alloc_pinned_memory(size):
    CARD.pinned.add(memory := np.full(size, 0xFF, np.uint8))
    return memory


def memcpy_async(target, source, size, kind, stream):
    """Only pinned memory is read or written later, when the stream gets there."""
    stream, sends = CARD.streams[stream], kind == cupy.cuda.runtime.memcpyHostToDevice
    on_card, on_host = (target, source) if sends else (source, target)
    assert not size or (CARD.memory.holds(on_card, size) and not CARD.memory.holds(on_host, size))
    CARD.counts["sent" if sends else "fetched"] += size
    stream.put(lambda: ctypes.memmove(target, source, size))
    if not CARD.pinned.holds(on_host, size):
        CARD.counts["unpinned"] += size
        stream.synchronize()


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_longlong * 24))
def gemm(given):
    """As cuBLAS documents it: by columns, and status 7 for a value that it does not allow."""
    stream, workspace, turns_a, turns_b, m, n, k, alpha, beta, batch, compute, algorithm, *rest = (
        given.contents
    )
    dtype = np.dtype({68: "float32", 77: "float32", 70: "float64"}[compute])
    alpha, beta = (np.frombuffer(ctypes.string_at(x, dtype.itemsize), dtype) for x in (alpha, beta))
    shapes, views = [(k, m) if turns_a else (m, k), (n, k) if turns_b else (k, n), (m, n)], []
    for at, (rows, columns) in enumerate(shapes):
        address, kind, leading, apart = rest[4 * at : 4 * at + 4]
        if leading < rows or apart < 0 or kind != (dtype == "float64"):
            return 7
        size = ((batch - 1) * apart + (columns - 1) * leading + rows) * dtype.itemsize
        strides = np.array([apart, 1, leading]) * dtype.itemsize
        memory = (ctypes.c_char * size).from_address(address)
        views.append(np.ndarray((batch, rows, columns), dtype, memory, 0, strides))
    if not workspace or algorithm != -1 or beta != 0 or np.shares_memory(views[2], views[0]):
        return 7

    def run():
        a, b, c = views
        assert all(CARD.memory.holds(x.ctypes.data, len(x.base)) for x in views)
        with np.errstate(all="ignore"):
            c[...] = alpha * (a.mT if turns_a else a) @ (b.mT if turns_b else b)

    CARD.counts["tf32" if compute == 77 else "gemms"] += 1
    stream = CARD.streams[stream]
    (stream.queue if stream.captured is None else stream.captured).append(run)
    return 0
