"""Times whole programs from Python: `python -m benchmarks.programs [WORD ...]`. Times are in µs."""

from benchmarks.contenders import compare, flops, ratio, row  # noqa: I001  (first, to pin the core)

import argparse
import bisect
import math
import random
import statistics
from collections.abc import Callable, Iterator

from benchmarks import program_cases as cases
from benchmarks.program_cases import Program, gradient, in_float64

CLASSES = ("under 1 MFLOP", "1 to 200 MFLOP", "over 200 MFLOP")
REDUCTIONS = ("sum", "mean", "max", "var", "logsumexp", "argmax")


def listed() -> Iterator[Program]:
    for sizes in [
        *[(1, 64, 64), (32, 64, 64), (1, 784, 256), (32, 784, 256), (67, 131, 35)],
        *[(1024, 1024, 1024), (513, 3001, 257), (4096, 16, 4096), (20000, 100, 10)],
    ]:
        yield cases.dense(*sizes)
    yield from (cases.dense(7, 33, 19, "tanh"), cases.dense(128, 384, 1536, "gelu"))
    for sizes in ((16, 30, 50), (100, 200, 150), (500, 500, 500)):
        yield in_float64(cases.dense(*sizes))
    for sizes in ((8, 32, 16), (64, 256, 128), (257, 513, 511)):
        yield gradient(cases.dense(*sizes, "tanh"))
    for product in [
        ((1024, 1024), (1024, 1024), "tn"),
        ((1024, 1024), (1024, 1024), "nt"),
        ((255, 129), (127, 255), "tt"),
        ((5000, 300), (5000, 20), "tn"),
        ((5000, 20), (5000, 300), "tn"),
        ((8, 1000), (1000, 1000), "nt"),
        ((1000, 1000), (1000, 1), "nn"),
        ((1000, 1000), (1000, 1), "tn"),
        ((1000, 4, 4), (1000, 4, 4), "nn"),
        ((20000, 3, 3), (20000, 3, 3), "nn"),
        ((5000, 8, 8), (5000, 8, 8), "nt"),
        ((300, 17, 23), (300, 17, 9), "tn"),
        ((64, 100, 48), (48, 72), "nn"),
    ]:
        yield cases.matmul(*product)
    for axis in (0, 1, None):
        yield cases.reduction("sum", (100, 37), axis)
        yield cases.reduction("sum", (2000, 1500), axis)
    for axis in range(3):
        yield cases.reduction("max", (50, 301, 70), axis)
        yield cases.reduction("var", (33, 65, 17), axis)
    yield in_float64(cases.reduction("mean", (100000, 12), 0))
    yield from (
        cases.reduction("logsumexp", (512, 1000), 1),
        cases.reduction("argmax", (4096, 100), 1),
    )
    yield from (cases.softmax((32, 10), 1), *(cases.softmax((777, 1001), axis) for axis in (0, 1)))
    for sizes in ((16, 64), (1024, 768)):
        yield from (cases.layer_norm(*sizes), gradient(cases.layer_norm(*sizes)))
    yield from (cases.chain(10, 100), cases.chain(1000, 1001), in_float64(cases.chain(300, 300)))
    yield from (cases.transpose((1000, 777), (1, 0)), cases.transpose((30, 50, 70), (2, 0, 1)))
    yield cases.distances(500, 300, 20)
    for shape in ((1, 4, 16, 64), (2, 4, 77, 40), (4, 8, 256, 64)):
        yield from (cases.attention(*shape), gradient(cases.attention(*shape)))
    yield cases.attention(1, 2, 2048, 64)
    yield from (cases.conv((8, 3, 32, 32), 16, 3), cases.conv((4, 64, 56, 56), 64, 3))
    yield gradient(cases.conv((16, 16, 28, 28), 32, 3))
    for network in (((20, 32, 3), 16), ((784, 256, 10), 64), ((512, 1024, 1024, 10), 256)):
        yield cases.sgd_step(*network)
    yield cases.per_example_gradients((64, 64, 10), 256)


def drawn(seed: int, count: int) -> Iterator[Program]:
    """Programs of the same families, at sizes that nothing was tuned for."""
    rng = random.Random(seed)

    def sizes(*most: int, total: float = 4e6) -> tuple[int, ...]:
        while True:
            found = tuple(round(2 * (n / 2) ** rng.random() ** 0.6) for n in most)
            if math.prod(found) <= total:
                return found

    def shape() -> tuple[int, ...]:
        return sizes(*rng.choice([(20000, 4000), (300, 300, 300)]))

    def product(batch: tuple[int, ...], m: int, k: int, n: int) -> Program:
        flips = rng.choice(["nn", "nt", "tn", "tt"])
        left, right = (k, m) if flips[0] == "t" else (m, k), (n, k) if flips[1] == "t" else (k, n)
        return cases.matmul(batch + left, batch + right, flips)

    smooth: list[Callable[[], Program]] = [
        lambda: cases.dense(*sizes(4000, 2000, 2000, total=1e9), rng.choice(["tanh", "gelu"])),
        lambda: product((), *sizes(4000, 4000, 4000, total=1e9)),
        lambda: product((), *(16 * n + rng.randrange(16) for n in sizes(99, 99, 99, total=2e5))),
        lambda: product((s := sizes(5000, 64, 64, 64, total=3e7))[:1], *s[1:]),
        lambda: cases.softmax(s := shape(), rng.randrange(len(s))),
        lambda: cases.layer_norm((s := sizes(5000, 2000))[0], s[1] + 4),
        lambda: cases.chain(*sizes(5000, 2000)),
        lambda: cases.distances(*sizes(2000, 2000, 300, total=1e8)),
        lambda: cases.attention(*sizes(4, 12, 512, 128, total=5e5)),
        lambda: cases.conv(
            (*(s := sizes(16, 128, 64, 128, total=5e5))[:3], s[2]), s[3], rng.choice([1, 3, 5])
        ),
    ]
    others: list[Callable[[], Program]] = [
        *[lambda: cases.reduction(rng.choice(REDUCTIONS), s := shape(), rng.randrange(len(s)))] * 3,
        lambda: cases.transpose(s := shape(), (*range(1, len(s)), 0)[:: rng.choice([1, 1, -1])]),
        lambda: cases.sgd_step(sizes(1000, 1000, 100, total=1e8), *sizes(512)),
    ]
    for _ in range(count):
        make = rng.choice(smooth + others)
        program = gradient(make()) if make in smooth and rng.random() < 0.3 else make()
        yield in_float64(program) if rng.random() < 0.25 else program


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="time only the programs with these in their names")
    parser.add_argument("--seed", type=int, help="draw the programs at random")
    parser.add_argument("--count", type=int, default=100, help="how many to draw")
    options = parser.parse_args()
    found: dict[str, list[tuple[float, str]]] = {name: [] for name in CLASSES}
    for one in listed() if options.seed is None else drawn(options.seed, options.count):
        if all(word in one.label for word in options.words):
            times = compare(one.ours, one.arrays, seconds=0.02, jax=one.jax, torch=one.torch)
            work = flops(one.ours, one.arrays)
            print(f"{row(one.label, times)}  MFLOP {work / 1e6:.3g}", flush=True)
            found[CLASSES[bisect.bisect((1e6, 2e8), work)]].append((ratio(times), one.label))
    print("\n| programs | count | geometric mean | lowest |\n" + "| --- " * 4 + "|")
    for name, results in found.items():
        if results:
            mean, (lowest, label) = statistics.geometric_mean(r for r, _ in results), min(results)
            print(f"| {name} | {len(results)} | {mean:.2f} | {lowest:.2f}, {label} |")


if __name__ == "__main__":
    main()
