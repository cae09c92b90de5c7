"""The interpreter's steps on CuPy arrays.

A node runs as a CuPy function where that gives NumPy's answer, else as a kernel of its own, and
failing both on the host.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import cupyx
import numpy as np
from cupyx.scipy import special

from gradwire.cuda.compiler import supports
from gradwire.cuda.device import Device
from gradwire.cuda.program import Program
from gradwire.dtypes import FLOAT64
from gradwire.errors import DataError
from gradwire.graph import CONSTANT, Graph, Tensor, tracing, variable
from gradwire.ops.special import MOST_NEGATIVE_TERMS
from gradwire.planning.backend import Resident, Unit, call_native
from gradwire.planning.cache import Cache
from gradwire.planning.cost import estimate
from gradwire.planning.interpreter import Step, StopFlag, numpy_step
from gradwire.primitives.movement import BROADCAST, broadcast

_KEPT_KERNELS = 1024
# Their NumPy functions reach CuPy's through NumPy's dispatch.
_DISPATCHED = {"reshape", "broadcast", "permute", "slice", "concat", "where", "cholesky", "slogdet"}
_DISPATCHED_IF_COMPLEX = {"matmul", "prod", "cumprod", "recurrence"}
# By primitive and kind of dtype. CuPy takes fmod in float64, and expm1(z) as exp(z) - 1.
_INEXACT_IN_CUPY = {("truncate_mod", "i"), ("expm1", "c")}


def _require(ok: Resident, x: Resident, **attrs: object) -> Resident:
    if not ok.all():
        raise DataError("a value is out of range")
    return x


def _bounded(q: Resident) -> Resident:
    return cupy.where(q < -MOST_NEGATIVE_TERMS, np.nan, q)


def _polygamma(n: Resident, x: Resident) -> Resident:
    n, x = n.astype(FLOAT64), x.astype(FLOAT64)
    y = cupy.where(n == 0, special.psi(x), special.polygamma(n, _bounded(x)))
    return cupy.where((n >= 0) & (n == cupy.floor(n)), y, np.nan)


_FUNCTIONS: dict[str, Callable[..., Resident]] = {
    "require": _require,
    "erf": special.erf,
    "erfc": special.erfc,
    "lgamma": special.gammaln,
    "digamma": special.psi,
    "bessel_i0e": special.i0e,
    "bessel_i1e": special.i1e,
    "igamma": special.gammainc,
    "igammac": special.gammaincc,
    "zeta": lambda x, q: special.zeta(x, _bounded(q)),
    "polygamma": _polygamma,
    "trigamma": lambda x: _polygamma(cupy.ones_like(x), x),
    "inverse": cupy.linalg.inv,
    # Looked up at first use, since its module cannot be imported without cuBLAS.
    "triangular_solve": lambda a, b, lower: cupyx.scipy.linalg.solve_triangular(a, b, lower=lower),
}


def _in_cupy(node: Tensor) -> Callable[..., Resident] | None:
    name, function, kind = node.primitive.name, node.primitive.numpy, node.dtype.kind
    if (name, kind) in _INEXACT_IN_CUPY:
        return None
    if isinstance(function, np.ufunc):
        return getattr(cupy, function.__name__, None)
    if name in _DISPATCHED or (name in _DISPATCHED_IF_COMPLEX and kind == "c"):
        return function
    return _FUNCTIONS.get(name)


class Steps:
    def __init__(self, device: Device) -> None:
        self._device, self._kernels = device, Cache[Program](_KEPT_KERNELS)

    def __call__(self, node: Tensor) -> Step:
        if node.primitive is CONSTANT:
            value = functools.cache(lambda: self._device.upload(node.attrs["value"]))
            return Step(lambda arrays, stop: (value(),), (), (node,))
        if function := _in_cupy(node):
            return Step(functools.partial(self._call, function, node), node.args, (node,))
        run = self._as_kernel if supports(node) else self._on_host
        return Step(functools.partial(run, node), node.args, (node,))

    def _call(
        self, function: Callable[..., Any], node: Tensor, arrays: list[Any], stop: StopFlag | None
    ) -> Sequence[Resident]:
        try:
            # Unless told to raise, CuPy passes a failed factorisation off as a result.
            with cupyx.errstate(linalg="raise"):
                return (function(*arrays, **node.attrs).astype(node.dtype, copy=False),)
        except (DataError, np.linalg.LinAlgError):  # The host words it, just as the CPU backend.
            return self._on_host(node, arrays, stop)

    def _on_host(
        self, node: Tensor, arrays: list[Any], stop: StopFlag | None
    ) -> Sequence[Resident]:
        results = numpy_step(node).run([*map(self._device.download, arrays)], stop)
        return [*map(self._device.upload, results)]

    def _as_kernel(self, node: Tensor, arrays: list[Any], stop: StopFlag | None) -> Any:
        # The kernel does any broadcast itself, which would take memory if it were done before.
        bases = [x.args[0] if x.primitive is BROADCAST else x for x in node.args]
        key = (node.primitive, *(x.spec for x in (*node.args, *bases)), *node.attrs.items())
        if not (program := self._kernels.get(key)):
            with tracing():
                inputs = [variable(x.spec) for x in bases]
                args = (broadcast(x, arg.shape) for x, arg in zip(inputs, node.args, strict=True))
                graph = Graph(inputs, [node.primitive(*args, **node.attrs)])
            unit = Unit(graph, operator.call, estimate(graph))
            program = self._kernels.put(key, Program(self._device, unit))
        parts = [x[tuple(map(slice, base.shape))] for x, base in zip(arrays, bases, strict=True)]
        return call_native(program, parts, stop)
