"""What every peer server shares: its settings, from the environment, and the forward pass."""

import os

import numpy as np

PORT = int(os.environ["PEER_PORT"])
BATCH = int(os.environ.get("PEER_BATCH", "0"))  # server-side batching across requests; 0 is off
STEM = os.environ["PEER_MODEL"]  # STEM.npz and STEM.onnx hold the same weights


def layers():
    z = np.load(STEM + ".npz")
    return [(z[f"w{i}"], z[f"b{i}"]) for i in range(len(z.files) // 2)]


def load(engine=None):
    """Return forward(x: float32[n, d]) -> float32[n, k]."""
    if (engine or os.environ["PEER_ENGINE"]) == "ort":
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # on by default, on Linux too
        import onnxruntime as ort

        opts = ort.SessionOptions()
        opts.intra_op_num_threads = opts.inter_op_num_threads = 1
        session = ort.InferenceSession(STEM + ".onnx", opts, providers=["CPUExecutionProvider"])
        return lambda x: session.run(["y"], {"x": x})[0]
    *hidden, (w_out, b_out) = layers()

    def forward(x):
        for w, b in hidden:
            x = x @ w
            x += b
            np.maximum(x, 0, out=x)
        return x @ w_out + b_out

    return forward


def array(data, shape):
    return np.array(data, np.float32).reshape(shape)


def batched(forward, xs):
    """One forward pass over several requests' rows, split back per request."""
    if len(xs) == 1:
        return [forward(xs[0])]
    y, out, at = forward(np.concatenate(xs)), [], 0
    for x in xs:
        out.append(y[at : at + len(x)])
        at += len(x)
    return out


def uvicorn_run(app):
    import uvicorn

    uvicorn.run(
        app,
        host="127.0.0.1",
        port=PORT,
        loop="uvloop",
        http="httptools",
        access_log=False,
        log_level="warning",
    )
