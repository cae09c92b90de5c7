"""Times the server beside its peers over HTTP: `python -m benchmarks.serving [WORKLOAD ...]`.

It needs Linux, two cores, wrk, and the peers that benchmarks/peers/setup.sh installs.
"""

import argparse
import base64
import json
import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmarks.peers import harness

# The peers that have been fastest at each workload. `--all` times every one that is installed.
_JSON, _BATCHED = ("mosec", "triton"), ("mosec_batch", "triton_batch")
_BINARY = ("mosec_msgpack", "mosec_msgpack_batch", "triton")
RIVALS = {
    "small": _BATCHED,
    "small_c1": _JSON,
    "medium": _JSON,
    "large": _JSON,
    "binary": _BINARY,
    "grad": ("hand_torch",),
    "grad_binary": ("tesseract",),
    "train": ("hand_torch_durable",),
    "binary_v2": _BINARY,
    "small_wide": _BATCHED,
    "medium_odd": _JSON,
    "binary_odd": _BINARY,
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
    if workload == "binary_v2":
        return harness.v2(workload)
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


def our_server(workload: str) -> harness.Peer:
    command = ["gradwire", "serve", "--port", "{port}"]
    probes = ("medium", workload) if workload == "train" else (workload,)  # Probes train nothing.
    return harness.Peer(sys.prefix, command, our_call, probes, prepare=_store_model)


def _rivals(workload: str, options: argparse.Namespace) -> Sequence[str]:
    if not options.all:
        return () if options.alone else RIVALS[workload]
    return [
        name
        for name, peer in harness.PEERS.items()
        if (harness.HOME / peer.venv).exists() and workload in peer.workloads and name != "gradwire"
    ]


def _timed(name: str, workload: str) -> dict[str, Any]:
    (row,) = harness.bench(name, [workload])
    print(json.dumps(row), file=sys.stderr, flush=True)
    assert row["non2xx"] == row["socket_errors"] == 0
    return row


def draw(ratios: dict[str, float], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 0.3 * len(ratios) + 0.8), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(ratios), list(ratios.values())), fmt="%.1f", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("requests a second, as a multiple of the fastest peer's (the line)")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(RIVALS), help=", ".join(RIVALS))
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    parser.add_argument("--all", action="store_true", help="time every installed peer")
    parser.add_argument("--chart", metavar="FILE", help="draw the ratios")
    options = parser.parse_args()
    os.sched_setaffinity(0, {int(harness.LOAD_CORE)})
    print("| workload | gradwire | fastest peer | requests/s | ratio | other peers |")
    print("| --- " * 6 + "|")
    ratios = {}
    for workload in options.workloads:
        harness.PEERS["gradwire"] = our_server(workload)
        ours = _timed("gradwire", workload)["rps"]
        rates = [(_timed(name, workload)["rps"], name) for name in _rivals(workload, options)]
        (best, name), *others = sorted(rates, reverse=True) or [(ours, "none")]
        ratios[workload] = ours / best
        cells = (f"{ours:,.0f}", name, f"{best:,.0f}", f"{ours / best:.2f}")
        rest = ", ".join(f"{name} {rate:,.0f}" for rate, name in others)
        print(f"| {' | '.join([workload, *cells, rest])} |", flush=True)
    if options.chart:
        draw(ratios, options.chart)


if __name__ == "__main__":
    main()
