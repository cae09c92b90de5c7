"""A large CSV's way to a model, and what records cost beside the same rows as tensors."""

import argparse
import tempfile
import time
from pathlib import Path

import duckdb
import numpy as np
import orjson

from tests.servers import Server, serving

NUMBERS, TEXTS = 24, 5


def write_csv(path: Path, rows: int) -> None:
    """Floats with all their digits, categories, and a target that follows two of the floats."""
    numbers = ", ".join(f"random() * {10 ** (n % 4)} AS x{n}" for n in range(NUMBERS))
    texts = ", ".join(f"'kind ' || (random() * 7)::INT AS t{n}" for n in range(TEXTS))
    with duckdb.connect(config={"threads": 1}) as database:
        database.execute("SELECT setseed(0)")
        table = f"SELECT *, x0 > x4 AS y FROM (SELECT {numbers}, {texts} FROM range({rows}))"
        database.execute(f"COPY ({table}) TO '{path}'")


def peak_bytes(server: Server) -> int:
    """The sum of each process's own peak, which is at least their peak together."""
    statuses = (
        Path(f"/proc/{one.pid}/status").read_text()
        for one in [server.process, *server.process.children(recursive=True)]
    )
    return sum(int(status.split("VmHWM:")[1].split()[0]) << 10 for status in statuses)


def upload_and_train(server: Server, path: Path) -> dict[str, float]:
    """Give the seconds of each call."""
    with path.open("rb") as file:
        calls = {
            "upload": lambda: server.send("PUT", "datasets/big", content=file),
            "table": lambda: server.put("models/big/table", dataset="big", target="y"),
            "epoch": lambda: server.post(
                "models/big/train", dataset="big", batch_size=256, validation=0.1
            ),
        }
        seconds = {}
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            seconds[name] = time.perf_counter() - start
    return seconds


def compare_predictions(server: Server, rows: int, rounds: int = 200) -> None:
    rng, seconds = np.random.default_rng(0), {"records": [], "inputs": []}
    for _ in range(rounds):
        numbers, codes = rng.random((rows, NUMBERS)).tolist(), rng.integers(0, 7, (rows, TEXTS))
        records = [
            {f"x{n}": x for n, x in enumerate(xs)}
            | {f"t{n}": f"kind {t}" for n, t in enumerate(ts)}
            for xs, ts in zip(numbers, codes, strict=True)
        ]
        forms = {"records": records, "inputs": {"numbers": numbers, "categories": codes.tolist()}}
        for form, value in forms.items():
            body, start = orjson.dumps({form: value}), time.perf_counter()
            server.client.post("/v1/models/big/predict", content=body).raise_for_status()
            seconds[form].append(time.perf_counter() - start)
    records, inputs = (np.median(some) * 1e3 for some in seconds.values())
    print(
        f"{rows} rows: records {records:.2f} ms, tensors {inputs:.2f} ms, {records / inputs:.2f}x"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    with tempfile.TemporaryDirectory() as folder, serving() as server:
        write_csv(path := Path(folder) / "big.csv", parser.parse_args().rows)
        print(f"{path.stat().st_size / 2**20:.0f} MiB of CSV")
        for name, seconds in upload_and_train(server, path).items():
            print(f"{name}: {seconds:.1f} s")
        print(f"peak memory: {peak_bytes(server) / 2**20:.0f} MiB")
        for rows in (1, 32, 1000):
            compare_predictions(server, rows)


if __name__ == "__main__":
    main()
