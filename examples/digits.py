"""Trains and serves scikit-learn's digits over HTTP: `python examples/digits.py [URL]`.

It needs a running server, and `pip install httpx scikit-learn`.
"""

import io
import sys

import httpx
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

client = httpx.Client(base_url=(sys.argv[1:] or ["http://127.0.0.1:8000"])[0], timeout=60)


def send(method, path, **request):
    return client.request(method, f"/v1/{path}", **request).raise_for_status().json()


x_train, x_test, y_train, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)
for name, x, y in (("digits-train", x_train, y_train), ("digits-test", x_test, y_test)):
    np.savez(file := io.BytesIO(), x=x, y=y)
    send("PUT", f"datasets/{name}", content=file.getvalue())

model = {
    "program": "h = dense((x - center) / spread, w1, b1, 'relu')\nlogits = dense(h, w2, b2)",
    "inputs": {"x": {"shape": [-1, 64]}},
    "constants": {
        "center": x_train.mean(0).tolist(),
        "spread": np.where(x_train.std(0), x_train.std(0), 1).tolist(),
    },
    "parameters": {
        "w1": {"shape": [64, 64], "init": "he_normal"},
        "b1": {"shape": [64], "init": "zeros"},
        "w2": {"shape": [64, 10], "init": "glorot_uniform"},
        "b2": {"shape": [10], "init": "zeros"},
    },
    "loss": "mean(softmax_cross_entropy(logits, y))",
    "metrics": {"accuracy": "mean(argmax(logits, axis=1) == y)"},
}
send("PUT", "models/digits", json=model)
send(
    "POST", "models/digits/train", json={"dataset": "digits-train", "epochs": 20, "batch_size": 32}
)
scores = send("POST", "models/digits/evaluate", json={"dataset": "digits-test"})
print(f"accuracy: {scores['metrics']['accuracy']:.3f}")

# Which pixel would do most for the probability of the right digit?
question = {"program": f"p = softmax(logits)[:, {y_test[0]}]", "wrt": ["x"]}
reply = send(
    "POST", "models/digits/predict", json={"inputs": {"x": x_test[:1].tolist()}, **question}
)
pixel = np.argmax(reply["gradients"]["x"]["data"])
print(
    f"a {y_test[0]} with probability {reply['outputs']['p']['data'][0]:.3f};",
    f"pixel {pixel} matters most",
)
