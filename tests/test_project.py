"""Generated files are current, imports point one way, and the package works once installed."""

import ast
import os
import re
import subprocess
import sys
import venv

import pytest

from tests.servers import check_readme_call, serving
from tools.generate import ROOT, generated_files


def test_generated_files_are_current():
    stale = [path.name for path, text in generated_files().items() if path.read_text() != text]
    assert stale == [], "run `make generate`"


@pytest.mark.parametrize("folder", ["core/gradwire", "service/gradwire_service"])
def test_each_part_imports_only_those_that_the_architecture_names_before_it(folder):
    package, text = ROOT / folder, (ROOT / "docs/architecture.md").read_text()
    rows = text.partition(f"| `{folder}/` |")[2].partition("\n\n")[0].splitlines()[2:]
    order = [name for row in rows for name in re.findall(r"`(\w+)", row.split("|")[1])]
    for path in set(package.rglob("*.py")) - {package / "__init__.py"}:
        part = path.relative_to(package).parts[0].removesuffix(".py")
        imported = {
            f"{node.module}.{alias.name}"
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.ImportFrom)
            for alias in node.names
        }
        allowed = {*order[: order.index(part) + 1], "VERSION"}
        for top, second, *_ in (name.split(".") for name in imported):
            assert second in allowed if top == package.name else top != "gradwire_service", path


@pytest.mark.skipif(not os.environ.get("CI"), reason="installs everything afresh; set CI=true")
def test_a_server_installed_from_a_wheel_or_from_git_answers(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    venv.create(tmp_path / "venv")
    programs = tmp_path / "venv/bin"
    pip = [sys.executable, "-m", "pip", "--python", programs / "python"]
    for requirement in (wheel, f"git+{ROOT.as_uri()}"):
        install = ["install", "--no-compile", "-c", ROOT / "constraints.txt", requirement]
        subprocess.run([*pip, *install], check=True)
        with serving("--compile", "always", command=[programs / "gradwire", "serve"]) as server:
            check_readme_call(server)
            assert server.plans()["compiled"] == 1
        subprocess.run([*pip, "uninstall", "-y", "gradwire"], check=True)
