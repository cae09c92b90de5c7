import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fuzz.targets import TARGETS

pytest.importorskip("atheris")


@pytest.mark.parametrize("name", TARGETS)
def test_a_short_seeded_run_finds_nothing(name, tmp_path):
    runs = {"table": 100, "onnx_file": 1000}.get(name, 2500)
    command = [
        sys.executable,
        "-m",
        "tests.fuzz.run",
        name,
        "-seed=1",
        f"-runs={runs}",
        f"-artifact_prefix={tmp_path}/",
    ]
    ended = subprocess.run(
        command,
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
        errors="replace",
    )
    assert ended.returncode == 0, ended.stdout[-2000:] + ended.stderr[-2000:]
    assert f"Done {runs} runs" in ended.stderr
