"""Puts NumPy and g++ behind the CuPy calls that the GPU backend makes, where there is no card.

CuPy itself is the real one. So are NVRTC, which compiles every kernel first, and the errors. A
call that has not been replaced here fails for want of a driver.
"""

import contextlib
import ctypes
import functools
from types import SimpleNamespace

import cupy
import numpy as np
import scipy.linalg
import scipy.special
from cuda import pathfinder
from cupy.cuda import nvrtc

from tests.gpu.stand_in import arrays, card, kernels

SPECIAL = "erf erfc gammaln psi i0e i1e gammainc gammaincc zeta polygamma".split()


def _replace(owner, **replacements):
    for name, replacement in replacements.items():
        getattr(owner, name)  # Only what CuPy has can be replaced.
        setattr(owner, name, replacement)


def _on_card(owner, **functions):
    _replace(owner, **{n: arrays.on_card(f, getattr(owner, n)) for n, f in functions.items()})


def _solve_triangular(a, b, lower):
    x = np.empty_like(b)
    for at in np.ndindex(a.shape[:-2]):
        trsm = scipy.linalg.get_blas_funcs("trsm", (a, b))
        x[at] = trsm(1, a[at], b[at], lower=lower)
    return x


def _pass_source_on():
    """What NVRTC has compiled is loaded from its source."""
    create, get, sources = nvrtc.createProgram, nvrtc.getCUBIN, {}

    def create_program(source, *rest):
        sources[program := create(source, *rest)] = source.encode()
        return program

    def get_cubin(program):
        assert get(program).startswith(b"\x7fELF")
        return sources.pop(program)

    _replace(nvrtc, createProgram=create_program, getCUBIN=get_cubin)


def _find_library(real, name):
    if name != "cublas":
        return real(name)
    library = kernels.runtime()
    ctypes.c_void_p.in_dll(library, "on_gemm").value = ctypes.cast(card.gemm, ctypes.c_void_p).value
    return SimpleNamespace(abs_path=library._name)


@functools.cache
def install():
    cupy.cuda.cublas = None  # The import below would load the library, which need not be installed.
    from cupyx.scipy import linalg, special

    ufuncs = [name for name, f in arrays.REAL.items() if isinstance(f, cupy.ufunc)]
    names = [*filter(vars(np).__contains__, ufuncs), "where", "zeros", "ascontiguousarray"]
    _on_card(cupy, **{name: getattr(np, name) for name in names})
    _on_card(special, **{name: getattr(scipy.special, name) for name in SPECIAL})
    _on_card(linalg, solve_triangular=_solve_triangular)
    _on_card(cupy.linalg, inv=arrays.quiet(np.linalg.inv))
    _replace(cupy, empty=arrays.empty)
    _replace(
        cupy.cuda,
        Device=contextlib.nullcontext,
        Stream=card.Stream,
        Module=card.Module,
        alloc_pinned_memory=card.alloc_pinned_memory,
    )
    _replace(
        cupy.cuda.runtime, getDeviceProperties=card.CARD.properties, memcpyAsync=card.memcpy_async
    )
    pool = SimpleNamespace(free_bytes=lambda: 0)
    _replace(cupy, get_default_memory_pool=lambda: pool)
    find = functools.partial(_find_library, pathfinder.load_nvidia_dynamic_lib)
    _replace(pathfinder, load_nvidia_dynamic_lib=find)
    _pass_source_on()
