"""The card: the streams that work runs on, their memory, and what its errors mean."""

import contextlib
import threading
from collections.abc import Iterator

import cupy
import numpy as np
from cupy.cuda import runtime

from gradwire.cuda.blas import Blas
from gradwire.cuda.compiler import compile_source
from gradwire.dtypes import UINT8, Array
from gradwire.errors import DeviceError
from gradwire.planning.backend import Resident

KEPT_WORKSPACE_BYTES = 256 << 20
_OUT_OF_MEMORY = 2  # In the runtime, the driver and cuSOLVER alike.


def _rounded_up(size: int) -> int:
    return 1 << max(size - 1, 1 << 16).bit_length()


class Lane:
    """A stream and its memory, which one thread has at a time.

    Every plan works in the same memory, so the card holds no more for many plans than for one.
    """

    def __init__(self, tf32: bool) -> None:
        self.stream = cupy.cuda.Stream(non_blocking=True)
        with self.stream:
            self.blas = Blas(self.stream.ptr, tf32)
            self._workspace = cupy.empty(0, UINT8)
        self._pinned: Array = np.empty(0, UINT8)

    def workspace(self, size: int) -> Resident:
        """Up to the size that is kept, it moves only when it grows."""
        if size > KEPT_WORKSPACE_BYTES:
            return cupy.empty(size, UINT8)
        if size > self._workspace.size:
            self._workspace = cupy.empty(_rounded_up(size), UINT8)
        return self._workspace

    def pinned(self, size: int) -> Array:
        if size > self._pinned.size:
            self._pinned = np.frombuffer(cupy.cuda.alloc_pinned_memory(_rounded_up(size)), UINT8)
        return self._pinned[:size]


class Device:
    """The first of the cards that this process can see."""

    def __init__(self, tf32: bool) -> None:
        self._tf32, self._held = tf32, threading.local()
        self._busy: set[Lane] = set()
        self.is_lost = False
        try:
            properties = runtime.getDeviceProperties(0)
        except runtime.CUDARuntimeError as error:
            raise DeviceError(
                f"the GPU backend finds no NVIDIA driver and card that it can use ({error})",
                "check that nvidia-smi lists the card and CUDA 13, or use the CPU backend",
            ) from None
        self.name: str = properties["name"].decode()
        self.memory_bytes: int = properties["totalGlobalMem"]
        self.architecture = f"{properties['major']}{properties['minor']}"
        try:
            compile_source("", self.architecture)
            with cupy.cuda.Device(0):
                self._idle = [Lane(tf32)]
        except (RuntimeError, OSError, MemoryError) as error:
            raise DeviceError(
                f"the GPU backend cannot start on {self.name} ({str(error).splitlines()[0]})",
                "install gradwire with its extra [gpu], and see that the card has free memory",
            ) from error

    @property
    def is_busy(self) -> bool:
        return bool(self._busy)

    @contextlib.contextmanager
    def lane(self) -> Iterator[Lane]:
        """Lend this thread a lane. All its work has ended when the outermost loan does."""
        if held := getattr(self._held, "lane", None):
            yield held
            return
        try:
            with cupy.cuda.Device(0), self._borrowed() as lane, lane.stream:
                yield lane
        except RuntimeError as error:
            if self.is_lost:
                raise DeviceError(f"the GPU has failed ({error})", "try again") from error
            if getattr(error, "status", None) == _OUT_OF_MEMORY:
                raise MemoryError(str(error)) from error
            raise

    @contextlib.contextmanager
    def _borrowed(self) -> Iterator[Lane]:
        try:
            lane = self._idle.pop()
        except IndexError:
            lane = Lane(self._tf32)
        self._held.lane = lane
        self._busy.add(lane)
        try:
            yield lane
        finally:
            self._held.lane = None
            self._busy.remove(lane)
            self._finish(lane)

    def _finish(self, lane: Lane) -> None:
        try:
            lane.stream.synchronize()
        except runtime.CUDARuntimeError:  # Only an error that spoils the context lasts till here.
            self.is_lost = True
            raise
        finally:
            self._idle.append(lane)
        pool = cupy.get_default_memory_pool()
        if pool.free_bytes() > self.memory_bytes // 8:  # Training jobs need the card too.
            pool.free_all_blocks()

    def upload(self, array: Array) -> Resident:
        """The copy is complete on return, so that any lane may read it."""
        with self.lane() as lane:
            copy = cupy.empty(array.shape, array.dtype)
            copy.set(np.asarray(array))
            lane.stream.synchronize()
            return copy

    def download(self, array: Resident) -> Array:
        with self.lane():
            copy: Array = array.get()
            return copy
