"""Times imported models beside ONNX Runtime: `python -m benchmarks.onnx_models [MODEL ...]`."""

from benchmarks import timing  # noqa: I001  (first, to pin the core)

import functools
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.real_models import exported, images, minilm, mlp, resnet18, session, tokens
from gradwire.models import predict
from gradwire.onnx import import_model

MODELS = {
    "mlp": (
        lambda path: exported(mlp(), (784,), path),
        [images(rows, 784) for rows in (1, 7, 32, 256)],
    ),
    "minilm": (
        lambda path: minilm(),
        [tokens(*sizes) for sizes in ((1, 16), (1, 128), (8, 64), (3, 200))],
    ),
    "resnet18": (
        lambda path: exported(resnet18(), (3, 224, 224), path),
        [images(rows, 3, 224, 224) for rows in (1, 4)],
    ),
}


def main() -> None:
    print("| model | input | gradwire, µs | ONNX Runtime, µs | ratio |\n" + "| --- " * 5 + "|")
    for name in sys.argv[1:] or MODELS:
        make, batches = MODELS[name]
        with tempfile.TemporaryDirectory() as folder:
            path = make(Path(folder) / "model.onnx")
            model, peer = import_model(path), session(path)
        for inputs in batches:
            ours = functools.partial(predict, model, inputs)
            theirs = functools.partial(peer.run, None, inputs)
            np.testing.assert_allclose(*ours()["outputs"].values(), *theirs(), atol=1e-4, rtol=1e-4)
            mine, other = timing.race({"ours": ours, "theirs": theirs}, 9, 0.03).values()
            shape = list(next(iter(inputs.values())).shape)
            print(
                f"| {name} | {shape} | {mine * 1e6:.1f} | {other * 1e6:.1f} | {other / mine:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
