"""Times the server on two cores beside one: `python -m benchmarks.scaling`. It needs wrk."""

import base64
import contextlib
import io
import itertools
import json
import os
import statistics
import time
from collections.abc import Iterator

import numpy as np

from benchmarks.peers import harness
from tests.servers import Server, array, serving, wait_for

CORES = sorted(os.sched_getaffinity(0))[:2]
_ROUNDS = 3


def store_network(server: Server, name: str, widths: tuple[int, ...]) -> None:
    program, parameters = "x", {}
    for n, shape in enumerate(itertools.pairwise(widths)):
        program = f"dense({program}, w{n}, None, '{'relu' if n < len(widths) - 2 else 'linear'}')"
        parameters[f"w{n}"] = {"shape": shape, "init": "he_normal"}
    server.put(
        f"models/{name}",
        program=f"y = {program}",
        inputs={"x": {"shape": [-1, widths[0]]}},
        parameters=parameters,
        loss="mean(softmax_cross_entropy(y, labels))",
    )


def load(server: Server, widths: tuple[int, ...], rows: int) -> tuple[str, bytes]:
    """Store a model and check its answer. Give the URL and body that ask for it."""
    name = "x".join(map(str, widths))
    store_network(server, name, widths)
    y = x = np.random.default_rng(0).standard_normal((rows, widths[0]), "f")
    fields = {"inputs": {"x": {"shape": x.shape, "b64": base64.b64encode(x).decode()}}}
    for n, (_, w) in enumerate(sorted(server.weights(name).items())):
        y = (np.maximum(y, 0) if n else y) @ w
    answer = server.post(f"models/{name}/predict", **fields)["outputs"]["y"]
    np.testing.assert_allclose(array(answer), y, rtol=1e-3, atol=1e-3)
    return f"{server.url}/v1/models/{name}/predict", json.dumps(fields).encode()


def timed(url: str, body: bytes, connections: int) -> dict[str, float]:
    found = harness.run_wrk(url, body, connections=connections, seconds=2, cores=CORES)
    assert found["non2xx"] == found["socket_errors"] == 0, found
    return found


def start_job(server: Server) -> str:
    rng = np.random.default_rng(0)
    data = {"x": rng.standard_normal((4096, 512), "f"), "labels": rng.integers(0, 10, 4096)}
    np.savez(file := io.BytesIO(), **data)
    server.send("PUT", "datasets/rows", content=file.getvalue())
    store_network(server, "trained", (512, 1024, 1024, 10))
    fields = {"dataset": "rows", "epochs": 10**5, "batch_size": 256, "background": True}
    job: str = server.post("models/trained/train", **fields)["job"]
    wait_for(lambda: server.get(f"jobs/{job}")["steps"] > 16)
    return job


def steps_per_second(server: Server) -> float:
    job = start_job(server)

    def next_report() -> tuple[float, int]:
        before = server.get(f"jobs/{job}")["steps"]
        steps = wait_for(lambda: (now := server.get(f"jobs/{job}")["steps"]) > before and now)
        return time.perf_counter(), steps

    began, first = next_report()
    time.sleep(5)
    ended, last = next_report()
    server.send("DELETE", f"jobs/{job}")
    return (last - first) / (ended - began)


@contextlib.contextmanager
def on_cores(count: int) -> Iterator[Server]:
    """The settings are the defaults for a machine with that many cores."""
    os.sched_setaffinity(0, CORES[:count])
    with serving(GRADWIRE_WORKERS="") as server:
        os.sched_setaffinity(0, CORES)
        yield server


def _row(label: str, before: float, after: float) -> None:
    print(f"| {label} | {before:,.4g} | {after:,.4g} | {after / before:.2f} |", flush=True)


def gains() -> None:
    print("| work | one core | two cores | gain |\n" + "| --- " * 4 + "|")
    with on_cores(1) as one, on_cores(2) as two:
        loads = [load(server, (64, 1024, 1024, 10), 256) for server in (one, two)]
        for label, connections in (("8 connections", 8), ("a lone caller", 1)):
            rounds = [[timed(*x, connections)["rps"] for x in loads] for _ in range(_ROUNDS)]
            _row(f"{label}, requests/s", *map(statistics.median, zip(*rounds, strict=True)))
        _row("a training job, steps/s", *map(steps_per_second, (one, two)))


def _p99s(loads: list[tuple[str, bytes, int]]) -> list[float]:
    return [statistics.median(timed(*x)["p99_ms"] for _ in range(_ROUNDS)) for x in loads]


def beside_a_job() -> None:
    print("\n| serving | p99 idle, ms | beside a job | ratio |\n" + "| --- " * 4 + "|")
    for cores in (1, 2):
        with on_cores(cores) as server:
            small, medium = load(server, (32, 64, 64, 1), 1), load(server, (784, 256, 10), 32)
            loads = {"small_c1": (*small, 1), "small": (*small, 32), "binary": (*medium, 8)}
            idle, job = _p99s([*loads.values()]), start_job(server)
            busy = _p99s([*loads.values()])
            assert server.get(f"jobs/{job}")["state"] == "running"
            for name, *pair in zip(loads, idle, busy, strict=True):
                _row(f"{name}, {('one core', 'two cores')[cores - 1]}", *pair)


if __name__ == "__main__":
    gains()
    beside_a_job()
