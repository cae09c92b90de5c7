"""An example body for each operation that takes JSON. Sent in this order, they all succeed."""

from typing import Any


def _tensor(shape: list[int], *data: float) -> dict[str, Any]:
    return {"dtype": "float32", "shape": shape, "data": list(data)}


_A, _B = _tensor([2, 3], 1, 2, 3, 4, 5, 6), _tensor([3, 2], 0, 1, -3, 2, 2, 1)
_SLOPE = {"program": "sum(tanh(x))", "inputs": {"x": _tensor([3], -1, 0, 2)}, "wrt": ["x"]}
_DATA = {"x": _A, "y": _tensor([2, 1], 1, 2)}

EXAMPLES: dict[str, dict[str, Any]] = {
    "compute": _SLOPE,
    "gradcheck": _SLOPE,
    "analyze": {"program": "softmax(x)", "inputs": {"x": {"dtype": "float32", "shape": [-1, 10]}}},
    "matmul": {"a": _A, "b": _B, "wrt": ["a"]},
    "dense": {"a": _A, "b": _B, "bias": _tensor([2], 1, 1), "activation": "relu", "wrt": ["bias"]},
    "reduce": {"x": _A, "op": "mean", "axis": [1]},
    "put_model": {
        "program": "fit = x @ w",
        "inputs": {"x": {"dtype": "float32", "shape": [-1, 3]}},
        "parameters": {"w": {"shape": [3, 1], "init": "zeros"}},
        "loss": "mean(square(fit - y))",
    },
    "train": {"data": _DATA, "optimizer": {"type": "sgd", "learning_rate": 0.01}, "epochs": 5},
    "predict": {"inputs": {"x": _A}, "wrt": ["x"]},
    "evaluate": {"data": _DATA},
    "put_alias": {"version": 1},
    "put_table": {"dataset": "churn", "target": "Churn", "ignore": ["customerID"], "hidden": [64]},
}
