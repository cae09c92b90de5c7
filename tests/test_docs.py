"""Runs the README's and the docs' `sh` and `python` blocks, in reading order, on one server.

A block that follows the comment <!-- installs --> needs the network, and runs only with CI=true.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gradwire_service.api.examples import EXAMPLES
from tests.servers import ENVIRONMENT, serving

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^(<!-- installs -->\s*)?^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
SERVE = re.compile(r"^gradwire serve\b(.*)$", re.MULTILINE)
# An error reply must fail the block. make only checks its targets, since it is what runs us.
PRELUDE = f"""set -euo pipefail
curl() {{ command curl --silent --show-error --fail-with-body "$@"; }}
make() {{ command make --dry-run -C {shlex.quote(str(ROOT))} "$@"; }}
"""


def pages():
    listed = re.findall(r"^\| \[.*?\]\((docs/\S+\.md)\)", (ROOT / "README.md").read_text(), re.M)
    return [ROOT / "README.md", *(ROOT / name for name in listed)]


def run_block(language, code, server, folder):
    code = re.sub(r"(127\.0\.0\.1|localhost):8000", server.url.removeprefix("http://"), code)
    if language == "sh":
        for flags in SERVE.findall(code):  # It would never end, so it is started and stopped.
            with serving(*shlex.split(flags, comments=True), "--port", 0) as other:
                other.client.get("/readyz").raise_for_status()
        code = PRELUDE + SERVE.sub("", code)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run(
        ["bash" if language == "sh" else sys.executable, "-c", code],
        cwd=folder,
        env=ENVIRONMENT | {"PATH": path, "GRADWIRE_URL": server.url},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=600,
    )


def test_every_page_is_listed_and_every_block_has_a_known_language():
    assert set((ROOT / "docs").glob("*.md")) <= set(pages())
    languages = {found[2] for page in pages() for found in BLOCK.finditer(page.read_text())}
    assert languages <= {"sh", "python", "text", "json"}


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_every_block_runs(tmp_path):
    for name in ("examples", "openapi"):
        (tmp_path / name).symlink_to(ROOT / name)
    failures = []
    with serving() as server:
        for page in pages():
            for installs, language, code in BLOCK.findall(page.read_text()):
                if language in ("sh", "python") and (not installs or os.environ.get("CI")):
                    done = run_block(language, code, server, tmp_path)
                    if done.returncode:
                        failures.append(f"{page.name}:\n{code}{done.stdout[-999:]}{done.stderr}")
        assert server.get("models")["models"]
    assert not failures, "\n\n".join(failures)


def test_the_specs_examples_succeed():
    with serving() as server:
        server.send("PUT", "datasets/churn", content=(ROOT / "examples/churn.csv").read_bytes())
        requests = {
            operation["operationId"]: (method, path, body.get("example"))
            for path, methods in server.client.get("/openapi.json").json()["paths"].items()
            for method, operation in methods.items()
            if (body := operation.get("requestBody", {}).get("content", {}).get("application/json"))
            and path.startswith("/v1/")
        }
        assert requests.keys() == EXAMPLES.keys()
        for method, path, example in map(requests.get, EXAMPLES):
            server.send(method, path[len("/v1/") :].format(name="m", alias="a"), json=example)
