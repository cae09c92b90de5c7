"""What the GPU tests run on: a real card where there is one, and otherwise the stand-in.

The stand-in is slow, so it gets a sample of the tests unless GPU_TESTS=all. With GPU_TESTS=card,
it is an error to have no card.
"""

import functools
import importlib.util
import os
import shutil
from pathlib import Path

import pytest

from gradwire.backends import open_backend

ROOT = Path(__file__).parents[2]


@functools.cache
def has_card():
    if not importlib.util.find_spec("cupy"):
        return False
    import cupy

    try:
        return cupy.cuda.runtime.getDeviceCount() > 0
    except cupy.cuda.runtime.CUDARuntimeError:
        return False


def runs_everything():
    return "GPU_TESTS" in os.environ or has_card()


def _need_stand_in():
    assert has_card() or os.environ.get("GPU_TESTS") != "card", "CuPy finds no card"
    if not (importlib.util.find_spec("cupy") and shutil.which("g++")):
        pytest.skip("needs CuPy, and a GPU or g++")


def gpu(tf32=False):
    if not has_card():
        _need_stand_in()
        importlib.import_module("tests.gpu.stand_in").install()
    return open_backend("gpu", tf32)


def stand_in_environment():
    _need_stand_in()
    folders = [
        ROOT / "tests/gpu/stand_in/site",
        ROOT,
        *filter(None, [os.environ.get("PYTHONPATH")]),
    ]
    return {"PYTHONPATH": os.pathsep.join(map(str, folders))}


def gpu_environment():
    """For a server on the GPU backend."""
    return {"GRADWIRE_BACKEND": "gpu"} | ({} if has_card() else stand_in_environment())


def sample(items, count):
    items = list(items)
    return items if runs_everything() else items[:: -(-len(items) // count)]


@pytest.fixture(scope="session", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request):
    """The environment for a server."""
    if request.param == "gpu" and not runs_everything():
        pytest.skip("there is no GPU; GPU_TESTS=all runs this on the stand-in")
    return gpu_environment() if request.param == "gpu" else {}
