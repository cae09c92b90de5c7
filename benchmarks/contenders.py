"""Sets one computation up in gradwire, JAX and PyTorch, and checks that they agree."""

from benchmarks import timing  # noqa: I001  (it must come before NumPy)

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch

import gradwire as gw
from tests.agreement import plan_for

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_cpu_enable_async_dispatch", False)  # Faster for JAX, in a call that waits.
torch.set_num_threads(timing.CORES)
Function = Callable[..., Any]
ON_ONE_CORE = "gradwire on one core"


def race(calls: dict[str, Function], seconds: float = 0.01) -> dict[str, float]:
    """Given several cores, gradwire also runs on one."""

    def on_one_core() -> None:
        gw.use_cores(1)
        calls["gradwire"]()
        gw.use_cores(timing.CORES)

    return timing.race(calls | ({ON_ONE_CORE: on_one_core} if timing.CORES > 1 else {}), 5, seconds)


def flops(function: Function, arrays: Sequence[np.ndarray]) -> int:
    """By gradwire's cost model."""
    return plan_for(function, *arrays).cost.flops


def _flat(result: Any) -> list[np.ndarray]:
    found = jax.tree.leaves(result)
    return [
        x.detach().resolve_conj().numpy() if isinstance(x, torch.Tensor) else np.asarray(x)
        for x in found
    ]


def compare(
    ours: Function, arrays: Sequence[np.ndarray], seconds: float = 0.01, **peers: Function | None
) -> dict[str, float]:
    """`peers` are named jax or torch. Each gets the arrays in its own type beforehand."""
    compiled = gw.jit(ours)
    calls = {"gradwire": lambda: compiled(*arrays)}
    if in_jax := peers.get("jax"):
        jitted, placed = jax.jit(in_jax), [jax.device_put(x.copy()) for x in arrays]
        several = isinstance(jitted(*placed), tuple | list)  # They are all ready together.
        calls["jax"] = (
            (lambda: (ys := jitted(*placed), ys[0].block_until_ready())[0])
            if several
            else lambda: jitted(*placed).block_until_ready()
        )
    if in_torch := peers.get("torch"):
        tensors = [torch.tensor(x) for x in arrays]
        calls["torch"] = lambda: in_torch(*tensors)
    answers = {name: _flat(call()) for name, call in calls.items()}
    for name in calls.keys() - {"gradwire"}:
        for actual, expected in zip(answers["gradwire"], answers[name], strict=True):
            if name == "jax" and not np.allclose(actual, expected, 1e-3, 1e-3):
                expected = expected.conj()  # JAX's complex gradients are the conjugates of ours.
            scale = float(np.abs(expected.astype(complex)).max())
            close = np.isclose(actual, expected, rtol=2e-3, atol=2e-4 * scale)
            # A few entries may fall on the other side of a kink.
            assert close.mean() > 0.999, f"gradwire and {name} disagree"
    return race(calls, seconds)


def ratio(times: dict[str, float]) -> float:
    """How many times as fast gradwire is as the fastest peer."""
    return min(time for name, time in times.items() if name != "gradwire") / times["gradwire"]


def row(label: str, times: dict[str, float]) -> str:
    each = "  ".join(f"{name} {time * 1e6:9.2f}" for name, time in times.items())
    return f"{label:56} {ratio(times):6.2f}x   {each}"
