"""cuBLAS, called directly: CuPy's binding refuses every call while a graph is being captured."""

import ctypes
import functools
from collections.abc import Mapping
from ctypes import c_int, c_longlong, c_size_t, c_void_p
from typing import Any

import cupy
import numpy as np
from cuda import pathfinder

from gradwire.cuda.products import Gemm, Matrices
from gradwire.dtypes import FLOAT32, FLOAT64, UINT8

_MATRICES = [c_void_p, c_int, c_int, c_longlong]  # Address, type, leading size and batch stride.
PROTOTYPES: dict[str, list[Any]] = {
    "cublasCreate_v2": [ctypes.POINTER(c_void_p)],
    "cublasSetStream_v2": [c_void_p, c_void_p],
    "cublasSetWorkspace_v2": [c_void_p, c_void_p, c_size_t],
    "cublasGemmStridedBatchedEx": [
        *(c_void_p, c_int, c_int, c_int, c_int, c_int),  # Handle, two transposes, m, n and k.
        *(c_void_p, *_MATRICES, *_MATRICES, c_void_p, *_MATRICES),  # alpha, A, B, beta and C.
        *(c_int, c_int, c_int),  # Batch size, compute type and algorithm.
    ],
}
_DATA_TYPES = {FLOAT32: 0, FLOAT64: 1}  # CUDA_R_32F and CUDA_R_64F.
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_32F_FAST_TF32 = 68, 70, 77
_DEFAULT_ALGORITHM = -1
_ALLOC_FAILED = 3
_WORKSPACE_BYTES = 32 << 20  # What NVIDIA advises for its largest cards.
_ONE_AND_ZERO = {dtype: np.array([1, 0], dtype) for dtype in _DATA_TYPES}


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)
    for name, parameters in PROTOTYPES.items():
        getattr(library, name).argtypes = parameters
    return library


def _call(name: str, *args: object) -> None:
    if status := getattr(_library(), name)(*args):
        kind = MemoryError if status == _ALLOC_FAILED else RuntimeError
        raise kind(f"{name} failed with status {status}")


class Blas:
    """A handle that works on one stream, for as long as the process lives."""

    def __init__(self, stream: int, tf32: bool) -> None:
        single = _COMPUTE_32F_FAST_TF32 if tf32 else _COMPUTE_32F
        self._compute_types = {FLOAT32: single, FLOAT64: _COMPUTE_64F}
        # With a workspace of its own, cuBLAS allocates nothing inside a graph.
        self._workspace = cupy.empty(_WORKSPACE_BYTES, UINT8)
        self._handle = c_void_p()
        _call("cublasCreate_v2", ctypes.byref(self._handle))
        _call("cublasSetStream_v2", self._handle, stream)  # This forgets any earlier workspace.
        _call("cublasSetWorkspace_v2", self._handle, self._workspace.data.ptr, _WORKSPACE_BYTES)

    def multiply(self, gemm: Gemm, addresses: Mapping[int, int]) -> None:
        """cuBLAS reads by columns, so it is asked for the transposes: c.T = b.T @ a.T."""
        dtype, one = gemm.dtype, _ONE_AND_ZERO[gemm.dtype].ctypes.data

        def described(x: Matrices) -> tuple[int, ...]:
            address = addresses[x.buffer] + x.offset * dtype.itemsize
            return address, _DATA_TYPES[dtype], x.leading, x.apart

        _call(
            "cublasGemmStridedBatchedEx",
            *(self._handle, gemm.b.is_by_columns, gemm.a.is_by_columns),
            *(gemm.columns, gemm.rows, gemm.depth),
            *(one, *described(gemm.b), *described(gemm.a)),
            *(one + dtype.itemsize, *described(gemm.c)),
            *(gemm.batch, self._compute_types[dtype], _DEFAULT_ALGORITHM),
        )
