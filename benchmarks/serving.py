"""Times the server beside its peers over HTTP: `python -m benchmarks.serving [WORKLOAD ...]`.

It needs Linux, two cores, wrk, and the peers that benchmarks/peers/setup.sh installs.
"""

import argparse
import base64
import json
import os
import sys
from typing import Any

import numpy as np

from benchmarks.peers import harness

RIVALS = {"grad": ("hand_torch", "tesseract"), "grad_binary": ("tesseract",)}


def _array(tensor: dict[str, Any]) -> np.ndarray:
    data = (
        np.frombuffer(base64.b64decode(tensor["b64"]), tensor["dtype"])
        if "b64" in tensor
        else tensor["data"]
    )
    return np.reshape(data, tensor["shape"])


def _tensor(array: np.ndarray, binary: bool) -> str:
    if not binary:
        return harness.tensor(array)
    return json.dumps({"shape": array.shape, "b64": base64.b64encode(array.tobytes()).decode()})


def our_call(workload: str) -> harness.Call:
    binary = harness.WORKLOADS[workload].binary
    inputs = ",".join(
        f'"{name}":{_tensor(x, binary)}' for name, x in harness.inputs(workload).items()
    )
    fields = {
        "program": "y = dense(x, w, b, 'relu')",
        "wrt": ["x", "w", "b"],
        "encoding": "b64" if binary else "json",
    }

    def decode(body: bytes, headers: Any) -> dict[str, np.ndarray]:
        reply = json.loads(body)
        gradients = {f"d{name}": _array(x) for name, x in reply["gradients"].items()}
        return {"y": _array(reply["outputs"]["y"]), **gradients}

    return harness.Call(
        "/v1/compute", f'{json.dumps(fields)[:-1]},"inputs":{{{inputs}}}}}'.encode(), decode
    )


harness.PEERS["gradwire"] = harness.Peer(
    sys.prefix, ["gradwire", "serve", "--port", "{port}"], our_call, tuple(RIVALS)
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(RIVALS), help=", ".join(RIVALS))
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    options = parser.parse_args()
    os.sched_setaffinity(0, {int(harness.LOAD_CORE)})
    lines = []
    for workload in options.workloads:
        rates = {}
        for name in ("gradwire", *(() if options.alone else RIVALS[workload])):
            (row,) = harness.bench(name, [workload])
            assert row["non2xx"] == row["socket_errors"] == 0, row
            print(json.dumps(row), flush=True)
            rates[name] = row["rps"]
        ours = rates.pop("gradwire")
        lines += [
            f"| {workload} | {ours:,.0f} | {name} | {rate:,.0f} | {ours / rate:.1f} |"
            for name, rate in rates.items()
        ]
    print(
        "\n| workload | gradwire, requests/s | peer | requests/s | ratio |\n" + "| --- " * 5 + "|"
    )
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
