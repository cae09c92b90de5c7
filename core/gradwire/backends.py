"""The backends, by name."""

import functools

from gradwire.errors import ArgumentError, DeviceError, brief
from gradwire.planning.backend import Backend
from gradwire.planning.on_cpu import CPU


def open_backend(name: str, tf32: bool = False) -> Backend:
    """`tf32` lets a GPU round the operands of float32 products to 10 bits."""
    if name not in ("cpu", "gpu"):
        raise ArgumentError(f"there is no backend {brief(name)}", 'use "cpu" or "gpu"')
    return CPU if name == "cpu" else _gpu(tf32)


@functools.cache
def _gpu(tf32: bool) -> Backend:
    try:
        from gradwire.cuda.backend import Gpu
    except ImportError as error:
        raise DeviceError(
            "the GPU backend needs CuPy, which cannot be imported",
            "install gradwire with its extra [gpu]",
        ) from error
    except OSError as error:
        raise DeviceError(
            f"CuPy cannot make its cache ({error})", "set CUPY_CACHE_DIR to a writable folder"
        ) from error
    return Gpu(tf32)
