import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fuzz.targets import TARGETS

pytest.importorskip("atheris")


@pytest.mark.parametrize(
    ("names", "runs"), [(["table"], 100), (sorted(TARGETS.keys() - {"table"}), 2500)]
)
def test_a_short_seeded_run_finds_nothing(names, runs, tmp_path):
    command = [
        sys.executable,
        "-m",
        "tests.fuzz.run",
        *names,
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
    assert ended.stderr.count(f"Done {runs} runs") == len(names)
