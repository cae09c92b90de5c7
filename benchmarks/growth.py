"""Measures the server at a usual size and at ten times that: `python -m benchmarks.growth`."""

import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from tests.servers import Server, serving

Call = Callable[[int], object]
_MODEL = {
    "program": "y = x * w",
    "inputs": {"x": {"shape": [-1]}},
    "parameters": {"w": [1.0]},
    "loss": "sum(y)",
}


def body(server: Server, numbers: int) -> Call:
    x = np.random.default_rng(0).normal(size=numbers).round(7).tolist()
    text = json.dumps({"program": "2 * x", "inputs": {"x": x}}).encode()
    return lambda turn: server.client.post("/v1/compute", content=text).raise_for_status()


def program(server: Server, lines: int) -> Call:
    text = "y = x\n" + "y = tanh(y) + x\n" * lines
    return lambda turn: server.post(
        "compute", program=f"{text}y * {turn}", inputs={"x": [1.0]}, wrt=["x"]
    )


def models(server: Server, count: int) -> Call:
    for number in range(count):
        server.put(f"models/m{number}", **_MODEL)
    return lambda turn: (
        server.put(f"models/new{turn}", **_MODEL),
        server.post(f"models/m{turn}/predict", inputs={"x": [1]}),
        server.get("models"),
    )


def versions(server: Server, count: int) -> Call:
    server.put("models/m", **_MODEL)
    for _ in range(count):
        server.post("models/m/train", data={"x": [1]})
    return lambda turn: (
        server.post("models/m/train", data={"x": [1]}),
        server.post("models/m/predict", inputs={"x": [1]}),
        server.get("models/m/versions"),
    )


CASES = {
    "numbers in a body and its reply": (body, 300_000),
    "lines of a new program, with its gradient": (program, 200),
    "models: store, predict, list": (models, 100),
    "versions: train, predict, list": (versions, 300),
}


def _peak_megabytes(server: Server) -> float:
    status = Path(f"/proc/{server.workers()[0].pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1000


def measure(prepare: Callable[[Server, int], Call], size: int) -> tuple[float, float]:
    """Give a call's median milliseconds, and the worker's peak memory above its idle figure."""
    with serving() as server:
        idle, call, times = _peak_megabytes(server), prepare(server, size), []
        for turn in range(9):
            began = time.perf_counter()
            call(turn)
            times.append(time.perf_counter() - began)
        return statistics.median(times) * 1000, _peak_megabytes(server) - idle


def main() -> None:
    print(
        "| what grows | size | ms | MB | ms at 10 times | MB at 10 times |\n" + "| --- " * 6 + "|"
    )
    for name, (prepare, size) in CASES.items():
        figures = (*measure(prepare, size), *measure(prepare, 10 * size))
        print(f"| {name} | {size:,} |", *(f"{figure:.0f} |" for figure in figures), flush=True)


if __name__ == "__main__":
    main()
