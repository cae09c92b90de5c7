"""Times each server from launch to its first answer, on one core: `python -m benchmarks.start`."""

import dataclasses
import os
import statistics
import time

from benchmarks import serving
from benchmarks.peers import harness

_STARTS, _SETTLING_SECONDS = 5, 5
_PROGRAM = harness.Call("/v1/compute", b'{"program": "2 * x", "inputs": {"x": [1, 2]}}', None)


def main() -> None:
    os.sched_setaffinity(0, {int(harness.LOAD_CORE)})
    ours = serving.our_server("medium")
    servers = {
        "gradwire, a program": dataclasses.replace(ours, format=lambda _: _PROGRAM, prepare=None),
        "gradwire, a model that is first stored and compiled": ours,
        "mosec": harness.PEERS["mosec"],
        "Triton": harness.PEERS["triton"],
    }
    print("| first answer | seconds | MB then | MB 5 s later |\n" + "| --- " * 4 + "|")
    for name, peer in servers.items():
        seconds = []
        for turn in range(_STARTS):
            with harness.running(peer, "medium") as server:
                seconds.append(server.ready_s)
                if turn == 0:
                    first = server.memory_mb()
                    time.sleep(_SETTLING_SECONDS)
                    later = server.memory_mb()
        print(f"| {name} | {statistics.median(seconds):.2f} | {first} | {later} |", flush=True)


if __name__ == "__main__":
    main()
