"""schemathesis over the whole spec: no 500, and no reply that breaks the schema."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.servers import serving
from tests.service.networks import DATA, NETWORK, npz

pytest.importorskip("schemathesis")
CHECKS = (
    "not_a_server_error,status_code_conformance,"
    "content_type_conformance,response_schema_conformance"
)
# Most requests name things that exist, or they would get no further than a 404.
CONFIG = """
[dictionaries]
names = {{ values = ["m", "m", "other"] }}
jobs = {{ values = ["{job}"] }}

[parameters]
"path.name" = {{ dictionary = "names", probability = 0.9 }}
"path.job" = {{ dictionary = "jobs", probability = 0.9 }}
"""


@pytest.mark.parametrize("selection", ["--exclude-method=DELETE", "--include-method=DELETE"])
def test_no_request_breaks_the_server_or_the_spec(tmp_path, selection):
    with serving("--max-seconds", 20, "--max-memory-bytes", 10**8) as server:
        server.put("models/m", **NETWORK)
        server.send("PUT", "datasets/m", content=npz(**DATA))
        job = server.post("models/m/train", dataset="m", background=True)["job"]
        server.finished(job)
        (tmp_path / "schemathesis.toml").write_text(CONFIG.format(job=job))
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{server.url}/openapi.json",
            selection,
        ]
        command += [
            "--checks",
            CHECKS,
            "--phases=examples,fuzzing",
            "--seed=1",
            "--suppress-health-check=all",
        ]
        command += ["--max-examples", os.environ.get("SCHEMATHESIS_EXAMPLES", "15")]
        ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stdout[-6000:] + ended.stderr[-2000:]
        assert "traceback" not in server.log()
