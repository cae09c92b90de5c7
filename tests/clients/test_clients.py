"""Generates each client from a live server's spec, and runs a user's program on it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.servers import serving

pytestmark = pytest.mark.skipif(
    not os.environ.get("CI"), reason="installs the generators; set CI=true"
)
HERE, ROOT = Path(__file__).parent, Path(__file__).parents[2]
TOOLS = ROOT / "build/generators"
KEY = "a-key"
TABLE = "x,size\n" + "".join(f"{x},{'large' if x > 5 else 'small'}\n" for x in range(11))
GRADIENT = {"gradient": [0.25, 1, "NaN"]}  # 1 / (2 sqrt(x)) at 4, 0.25 and NaN.
SESSION = {**GRADIENT, "error": [422, 1], "version": 2, "values": ["small", "large"]}
ANNOTATIONS = Path("/usr/share/java/jakarta-annotation-api.jar")


def needs(*programs):
    missing = [one for one in programs if not shutil.which(one)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}")


@pytest.fixture(scope="module")
def server():
    with serving("--api-key", KEY) as running:
        yield running


def generated(language, server, folder):
    (spec := folder / "spec.json").write_bytes(server.client.get("/openapi.json").content)
    command = [sys.executable, ROOT / "openapi/generate.py", language]
    subprocess.run([*command, "--spec", spec, "--out", folder], check=True)
    return folder / language


def seen_by(command, server, folder, **environment):
    arguments = [*command, server.url, KEY, TABLE]
    return json.loads(subprocess.check_output(arguments, cwd=folder, env=os.environ | environment))


def test_python(server, tmp_path):
    folder = generated("python", server, tmp_path)
    command = [TOOLS / "bin/python", HERE / "session.py"]
    assert seen_by(command, server, folder, PYTHONPATH=str(folder)) == SESSION


@needs("npm")
def test_typescript(server, tmp_path):
    folder = generated("typescript", server, tmp_path)
    shutil.copy(HERE / "session.ts", folder)
    subprocess.run(["node_modules/.bin/tsc"], cwd=folder, check=True)
    assert seen_by(["node", "dist/session.js"], server, folder) == SESSION


@needs("javac")
@pytest.mark.skipif(not ANNOTATIONS.exists(), reason="needs libjakarta-annotation-api-java")
def test_java(server, tmp_path):
    sources = (generated("java", server, tmp_path) / "src/main").rglob("*.java")
    # The generator's own jar has Jackson in it, so Maven is not needed.
    path = ["-cp", f".:{ANNOTATIONS}:{next(TOOLS.rglob('openapi-generator.jar'))}"]
    compile_all = ["javac", "-proc:none", "-d", ".", *path, HERE / "Session.java", *sources]
    subprocess.run(compile_all, cwd=tmp_path, check=True)
    assert seen_by(["java", *path, "Session"], server, tmp_path) == GRADIENT


@needs("java", "go")
def test_go(server, tmp_path):
    folder = generated("go", server, tmp_path)
    shutil.copy(HERE / "session.go", program := folder / "api")
    offline = {"GOPROXY": "off", "GOTOOLCHAIN": "local"}
    assert seen_by(["go", "run", "."], server, program, **offline) == GRADIENT
