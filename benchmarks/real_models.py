"""Real models as ONNX files, for the benchmark and the tests."""

import os
import warnings
from pathlib import Path

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")

import numpy as np
import onnxruntime
import safetensors.torch
import torch
from huggingface_hub import hf_hub_download
from torch import nn


def session(model: bytes | Path) -> onnxruntime.InferenceSession:
    """ONNX Runtime on one core, with all its optimisations."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def exported(module: nn.Module, shape: tuple[int, ...], path: Path, dynamo: bool = False) -> Path:
    """Export with a free batch, an input `x` and an output `y`."""
    free = {"dynamic_shapes": ({0: "batch"},)} if dynamo else {"dynamic_axes": {"x": {0: "batch"}}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(),
            (torch.ones(2, *shape),),
            path,
            input_names=["x"],
            output_names=["y"],
            dynamo=dynamo,
            verbose=False,
            **free,
        )
    return path


def mlp() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)
    )


class _Block(nn.Module):
    def __init__(self, ins: int, outs: int) -> None:
        super().__init__()
        stride = outs // ins
        self.conv1, self.bn1 = nn.Conv2d(ins, outs, 3, stride, 1, bias=False), nn.BatchNorm2d(outs)
        self.conv2, self.bn2 = nn.Conv2d(outs, outs, 3, 1, 1, bias=False), nn.BatchNorm2d(outs)
        shortcut = [nn.Conv2d(ins, outs, 1, stride, bias=False), nn.BatchNorm2d(outs)]
        self.downsample = nn.Sequential(*shortcut * (stride > 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


def resnet18() -> nn.Module:
    """With the weights of timm/resnet18.a1_in1k."""
    layers = {
        "conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False),
        "bn1": nn.BatchNorm2d(64),
        "relu": nn.ReLU(),
        "maxpool": nn.MaxPool2d(3, 2, 1),
    }
    for number, outs in enumerate((64, 128, 256, 512), 1):
        layers[f"layer{number}"] = nn.Sequential(
            _Block(max(outs // 2, 64), outs), _Block(outs, outs)
        )
    layers |= {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "fc": nn.Linear(512, 1000)}
    network = nn.Sequential()
    for name, layer in layers.items():
        network.add_module(name, layer)
    weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    network.load_state_dict(safetensors.torch.load_file(weights))
    return network


def minilm() -> Path:
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def images(*shape: int) -> dict[str, np.ndarray]:
    return {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}


def tokens(batch: int, length: int) -> dict[str, np.ndarray]:
    """Each row but the first ends in padding."""
    rng = np.random.default_rng(0)
    lengths = np.append(length, rng.integers(1, length + 1, batch - 1))
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    ids = rng.integers(1000, 30000, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}
