"""Times every op, forward and backward, small and large: `python -m benchmarks.ops [OP ...]`."""

from benchmarks.contenders import Function, compare, ratio, row  # noqa: I001  (first, to pin the core)

import argparse
import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import torch

import gradwire as gw
from benchmarks.op_cases import CASES, Case, make_inputs
from gradwire.ops.reference import describe_ops

SIZES = {"small": (32, 64), "large": (1024, 1024)}
# Each of these is one call of SciPy or LAPACK.
LIBRARY_CALLS = {
    *("igamma", "igammac", "polygamma", "zeta"),
    *("cholesky", "slogdet", "triangular_solve"),
}


def _torch_gradient(function: Function, wrt: tuple[int, ...]) -> Function:
    def gradient(weights: Any, *xs: Any) -> Any:
        chosen = [xs[n].requires_grad_() for n in wrt]
        return torch.autograd.grad((function(*xs) * weights).real.sum(), chosen)

    return gradient


def time_case(case: Case, shape: tuple[int, int]) -> Iterator[tuple[str, dict[str, float]]]:
    """Backward is the gradient of the sum of the result times fixed weights."""
    xs = make_inputs(case.inputs, *shape)
    yield "forward", compare(case.ours, xs, jax=case.jax, torch=case.torch)
    y = case.ours(*xs)
    wrt = (
        tuple(n for n, x in enumerate(xs) if x.dtype.kind in "fc") if case.wrt is None else case.wrt
    )
    if not wrt or y.dtype.kind not in "fc":
        return
    weights = np.random.default_rng(1).standard_normal(y.shape).astype(y.dtype)
    after_weights = tuple(n + 1 for n in wrt)
    yield (
        "backward",
        compare(
            gw.grad(lambda w, *xs: gw.sum(gw.real(case.ours(*xs) * w)), after_weights),
            [weights, *xs],
            jax=jax.grad(lambda w, *xs: (case.jax(*xs) * w).real.sum(), after_weights),
            torch=_torch_gradient(case.torch, wrt),
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", help="by default, all")
    parser.add_argument("--large", type=int, nargs=2, default=SIZES["large"], metavar="SIZE")
    options = parser.parse_args()
    families = {one.name: one.family for one in describe_ops()}
    print("Not timed:", sorted(set(families) - {case.name.split()[0] for case in CASES}))
    found: dict[str, dict[tuple[str, str], list[float]]] = defaultdict(lambda: defaultdict(list))
    for case in CASES:
        name = case.name.split()[0]
        for size, shape in (SIZES | {"large": options.large}).items():
            for way, times in time_case(case, shape) if name in (options.ops or families) else ():
                print(row(f"{case.name}, {size}, {way}", times), flush=True)
                group = f"`{name}`" if name in LIBRARY_CALLS else families[name]
                found[group][way, size].append(ratio(times))
    columns = [(way, size) for way in ("forward", "backward") for size in SIZES]
    print("\nTimes are in µs. Geometric mean (and lowest) of the ratios to the faster peer:\n")
    print(
        "| ops |", " | ".join(", ".join(column) for column in columns), "|\n" + "| --- " * 5 + "|"
    )
    for group in sorted(found, key=lambda group: group.startswith("`")):
        cells = [
            f"{statistics.geometric_mean(ratios):.2f}" + f" ({min(ratios):.2f})" * (len(ratios) > 1)
            if (ratios := found[group][column])
            else "-"
            for column in columns
        ]
        print(f"| {group} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
