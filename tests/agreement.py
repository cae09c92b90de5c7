"""Runs one function on both executors, and compares them as the contract says."""

import numpy as np

from gradwire.graph import Graph, Spec, tracing, variable
from gradwire.native.target import Target, host
from gradwire.planning.backend import Backend
from gradwire.planning.on_cpu import CPU, Cpu
from gradwire.planning.plan import Plan
from gradwire.transforms.trees import leaves

_X86 = {
    "avx512": ("x86-64-v4", "avx,avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl"),
    "avx2": ("x86-64-v3", "avx,avx2,fma,f16c"),
    "sse2": ("x86-64", "sse2"),
}
# The host, and every narrower x86 that it can run.
TARGETS = {"host": host()} | {
    name: target
    for name, (cpu, features) in _X86.items()
    if all(map(host().has, features.split(",")))
    and (target := Target(host().triple, cpu, "+" + features.replace(",", ",+"))).vector_bytes
    < host().vector_bytes
}


def plan_for(function, *arrays, backend=CPU):
    with tracing():
        inputs = [variable(Spec(x.shape, x.dtype)) for x in arrays]
        return Plan(Graph(inputs, leaves(function(*inputs))), backend=backend)


def compiled(function, *arrays, target=None):
    """`target` is a processor for the CPU backend, or another backend."""
    backend = target if isinstance(target, Backend) else Cpu(target)
    plan = plan_for(function, *arrays, backend=backend)
    plan.compile()
    assert plan.is_compiled
    return plan.run(arrays)


def assert_agree(actual, expected, ulps=50):
    """Equal up to rounding, measured against the largest entry, and exactly on all else."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind not in "fc":
        return np.testing.assert_array_equal(actual, expected)
    actual, expected = (x.reshape(-1).view(x.real.dtype) for x in (actual, expected))
    info = np.finfo(expected.dtype)
    scale = float(abs(expected[np.isfinite(expected)]).max(initial=0))
    atol = ulps * (float(info.eps) * scale + float(info.smallest_subnormal))
    np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=0, atol=atol)
    zeros = (actual == 0) & (expected == 0)
    return np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]))


def check_compiled(function, *arrays, target=None, ulps=50):
    """The reference is the interpreter on NumPy. Another backend's interpreter is checked too."""
    expected = plan_for(function, *arrays).run(arrays)
    results = [compiled(function, *arrays, target=target)]
    if isinstance(target, Backend):
        results.append(plan_for(function, *arrays, backend=target).run(arrays))
    for found in results:
        for pair in zip(found, expected, strict=True):
            assert_agree(*pair, ulps)
