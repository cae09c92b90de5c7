"""Times large programs on all cores, on one, and in the peers: `python -m benchmarks.cores`."""

import os

os.environ.setdefault("BENCHMARK_CORES", str(len(os.sched_getaffinity(0))))

from benchmarks.contenders import ON_ONE_CORE, compare, ratio, timing  # noqa: I001

from collections.abc import Iterator

from benchmarks import program_cases as cases
from benchmarks import training


def timed() -> Iterator[tuple[str, dict[str, float]]]:
    for one in (
        cases.dense(32, 784, 256),
        cases.dense(1024, 1024, 1024),
        cases.matmul((5000, 8, 8), (5000, 8, 8), "nt"),
        cases.chain(1000, 1001),
        cases.reduction("sum", (2000, 1500), None),
        cases.reduction("sum", (2000, 1500), 0),
        cases.layer_norm(1024, 768),
        cases.attention(4, 8, 256, 64),
        cases.conv((4, 64, 56, 56), 64, 3),
        cases.sgd_step((512, 1024, 1024, 10), 256),
    ):
        yield one.label, compare(one.ours, one.arrays, seconds=0.05, jax=one.jax, torch=one.torch)
    yield "training 784-256-10, batch 64", training.compare((784, 256, 10), 64)


def main() -> None:
    print(f"| program | 1 core, µs | {timing.CORES} cores, µs | gain | fastest peer | µs | ratio |")
    print("| --- " * 7 + "|")
    for label, times in timed():
        alone, ours = times.pop(ON_ONE_CORE), times["gradwire"]
        peer = min(times.keys() - {"gradwire"}, key=times.__getitem__)
        print(
            f"| {label} | {alone * 1e6:,.0f} | {ours * 1e6:,.0f} | {alone / ours:.2f} "
            f"| {peer} | {times[peer] * 1e6:,.0f} | {ratio(times):.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
