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

# The peers that have been fastest at each workload. `--all` times every one that is installed.
RIVALS = {
    "small": ("mosec_batch", "mosec"),
    "small_c1": ("mosec",),
    "medium": ("mosec",),
    "large": ("mosec",),
    "binary": ("mosec_msgpack",),
    "grad": ("hand_torch",),
    "grad_binary": ("tesseract",),
    "train": ("hand_torch_durable",),
}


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


def _body(fields: dict[str, Any], name: str, tensors: dict[str, str]) -> bytes:
    listed = ",".join(f'"{key}":{text}' for key, text in tensors.items())
    return f'{json.dumps(fields)[:-1]}{"," * bool(fields)}"{name}":{{{listed}}}}}'.encode()


def _decode(body: bytes, headers: Any) -> dict[str, np.ndarray]:
    reply = json.loads(body)
    gradients = {f"d{name}": _array(x) for name, x in reply["gradients"].items()}
    return {"y": _array(reply["outputs"]["y"]), **gradients}


def our_call(workload: str) -> harness.Call:
    kind, binary = harness.WORKLOADS[workload].kind, harness.WORKLOADS[workload].binary
    tensors = {name: _tensor(x, binary) for name, x in harness.inputs(workload).items()}
    fields: dict[str, Any] = {"encoding": "b64"} if binary else {}
    if kind == "forward":
        return harness.Call("/v1/models/m/predict", _body(fields, "inputs", tensors), _decode)
    if kind == "grad":
        fields |= {"program": "y = dense(x, w, b, 'relu')", "wrt": ["x", "w", "b"]}
        return harness.Call("/v1/compute", _body(fields, "inputs", tensors), _decode)
    fields = {"loss": "mean(softmax_cross_entropy(y, labels))", "keep_versions": 2}
    return harness.Call(
        "/v1/models/m/train", _body(fields, "data", tensors), lambda body, _: json.loads(body)
    )


def _store_model(url: str, model: str) -> None:
    layers = harness.weights(model)
    tensors = {
        f"{key}{n}": _tensor(x, True)
        for n, layer in enumerate(layers)
        for key, x in zip("wb", layer, strict=True)
    }
    program = "x"
    for n in range(len(layers)):
        program = f"dense({program}, w{n}, b{n}, '{'relu' if n + 1 < len(layers) else 'linear'}')"
    fields = {
        "program": f"y = {program}",
        "inputs": {"x": {"shape": [-1, harness.MODELS[model][0]]}},
    }
    status, reply, _ = harness.post(
        url + "/v1/models/m", _body(fields, "parameters", tensors), method="PUT"
    )
    assert status == 201, reply


def _ours(workload: str) -> harness.Peer:
    command = ["gradwire", "serve", "--port", "{port}"]
    probes = (
        ("medium", workload) if workload == "train" else (workload,)
    )  # Readiness trains nothing.
    return harness.Peer(sys.prefix, command, our_call, probes, prepare=_store_model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(RIVALS), help=", ".join(RIVALS))
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    parser.add_argument("--all", action="store_true", help="time every installed peer")
    options = parser.parse_args()
    os.sched_setaffinity(0, {int(harness.LOAD_CORE)})
    lines = []
    for workload in options.workloads:
        rates, harness.PEERS["gradwire"] = {}, _ours(workload)
        installed = (
            name
            for name, peer in harness.PEERS.items()
            if (harness.HOME / peer.venv).exists()
            and workload in peer.workloads
            and name != "gradwire"
        )
        rivals = list(installed) if options.all else () if options.alone else RIVALS[workload]
        for name in ("gradwire", *rivals):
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
