"""A small float64 network and its data, for the tests of models and training."""

import io

import numpy as np

_rng = np.random.default_rng(0)
WEIGHTS = {
    name: _rng.normal(size=shape) / 2
    for name, shape in {"w1": (4, 5), "b1": 5, "w2": (5, 3), "b2": 3}.items()
}
DATA = {"x": _rng.normal(size=(50, 4)), "y": _rng.integers(0, 3, 50)}
NETWORK = {
    "program": "h = dense(x, w1, b1, 'tanh')\nlogits = dense(h, w2, b2)",
    "inputs": {"x": {"dtype": "float64", "shape": [-1, 4]}},
    "parameters": WEIGHTS,
    "loss": "mean(softmax_cross_entropy(logits, y))",
}


def logits(x, w=WEIGHTS):
    return np.tanh(x @ w["w1"] + w["b1"]) @ w["w2"] + w["b2"]


def losses(x, y, w=WEIGHTS):
    z = logits(x, w)
    return np.log(np.exp(z).sum(1)) - z[np.arange(len(y)), y]


def counter(size=1):
    """A model whose every weight is the number of COUNT steps that it has taken."""
    return {
        "program": "y = x + mean(w)",
        "inputs": {"x": {"shape": [-1]}},
        "parameters": {"w": {"shape": [size], "init": "zeros"}},
        "loss": "-sum(w)",
    }


COUNT = {"data": {"x": [0]}, "optimizer": {"type": "sgd", "learning_rate": 1}}


def served(server, name, **fields):
    """The version of a counter that answers, and its count."""
    reply = server.post(f"models/{name}/predict", inputs={"x": [0]}, **fields)
    return reply["version"], reply["outputs"]["y"]["data"][0]


def npz(save=np.savez, **arrays):
    save(file := io.BytesIO(), **arrays)
    return file.getvalue()
