"""The generated files are current, and the package works once installed elsewhere."""

import os
import subprocess
import sys
import venv

import pytest

from tests.servers import check_readme_call, serving
from tools.generate import ROOT, generated_files


def test_generated_files_are_current():
    stale = [path.name for path, text in generated_files().items() if path.read_text() != text]
    assert stale == [], "run `make generate`"


@pytest.mark.skipif(not os.environ.get("CI"), reason="installs everything afresh; set CI=true")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_server_answers(source, tmp_path):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    venv.create(tmp_path / "venv", with_pip=True)
    programs = tmp_path / "venv/bin"
    install = [programs / "pip", "install", "--no-compile", "-c", ROOT / "constraints.txt"]
    subprocess.run([*install, requirement], check=True)
    with serving("--compile", "always", command=[programs / "gradwire", "serve"]) as server:
        check_readme_call(server)
        assert server.plans()["compiled"] == 1
