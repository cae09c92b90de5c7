"""The same cores for every contender, and timings taken in turns. Import this before NumPy."""

import os
import time
from collections.abc import Callable, Mapping

for _name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # They would slow NumPy down.
    os.environ.pop(_name, None)
CORES = int(os.environ.get("BENCHMARK_CORES", "1"))
os.environ.update({f"{name}_NUM_THREADS": str(CORES) for name in ("OMP", "OPENBLAS", "MKL")})
os.environ["JAX_PLATFORMS"] = "cpu"
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])


def _seconds_each(call: Callable[[], object], count: int) -> float:
    if CORES > 1:  # The last contender's threads may still be spinning.
        time.sleep(0.05)
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def race(
    calls: Mapping[str, Callable[[], object]], rounds: int = 5, seconds: float = 0.01
) -> dict[str, float]:
    """Give each contender's best time for one call. Taking turns spreads noise over them all."""
    counts = {name: max(1, int(seconds / _seconds_each(call, 2))) for name, call in calls.items()}
    times = [
        {name: _seconds_each(call, counts[name]) for name, call in calls.items()}
        for _ in range(rounds)
    ]
    return {name: min(one[name] for one in times) for name in calls}
