"""The image and the compose file, as far as they can be checked with no Docker engine."""

import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from gradwire_service.settings import Settings
from tests.servers import ENVIRONMENT, serving
from tests.service.networks import counter

ROOT = Path(__file__).parents[1]
COMPOSE = os.environ.get("DOCKER_COMPOSE") or shutil.which("docker-compose")
PUBLIC_PYTHON = "/usr/bin/python3"  # One that another user may run.


@pytest.mark.skipif(not COMPOSE, reason="needs docker-compose")
def test_compose_file():
    def services(*profiles):
        command = [COMPOSE, *(f"--profile={one}" for one in profiles), "config", "--format=json"]
        return json.loads(subprocess.check_output(command, cwd=ROOT, env=ENVIRONMENT))["services"]

    assert list(services()) == ["gradwire"]
    assert {volume["target"] for volume in services()["gradwire"]["volumes"]} == {"/data", "/keys"}
    cluster = services("cluster")
    assert cluster.keys() == {"gradwire", "proxy", "replica", "postgres", "s3"}
    given = {
        k.removeprefix("GRADWIRE_").lower(): v for k, v in cluster["replica"]["environment"].items()
    }
    settings = Settings(**{k: v for k, v in given.items() if v and k in Settings.model_fields})
    password = cluster["postgres"]["environment"]["POSTGRES_PASSWORD"]
    assert f":{password}@postgres/" in settings.database_url.get_secret_value()
    for service in services("*").values():
        assert service["read_only"]
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        assert all(
            Path(one["source"]).exists() for one in service["volumes"] if one["type"] == "bind"
        )


def stage(name):
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
    (found,) = (
        one for one in text.split("FROM ") if one.partition("\n")[0].endswith(f" AS {name}")
    )
    return [line.split(None, 1) for line in found.splitlines()[1:] if line and line[0] != "#"]


@pytest.mark.skipif(
    not (os.environ.get("CI") and os.geteuid() == 0),
    reason="installs afresh, and needs root to drop it; set CI=true",
)
def test_the_images_steps_give_a_working_server_for_its_user():
    """Absolute paths are moved into a clean folder, where only the volumes are writable."""
    with tempfile.TemporaryDirectory() as folder:
        root, key = Path(folder), None
        root.chmod(0o755)

        def moved(text):
            return re.sub(r"(?<![\w/])/(opt|data|keys|src)\b", rf"{root}/\1", text)

        (source := root / "src").mkdir()
        for instruction, text in stage("build"):
            if instruction == "COPY":
                *names, target = text.split()
                subprocess.run(
                    ["cp", "-r", *(ROOT / name for name in names), target], cwd=source, check=True
                )
            elif instruction == "RUN":
                subprocess.run(
                    moved(text).replace("python ", f"{PUBLIC_PYTHON} ", 1),
                    shell=True,
                    cwd=source,
                    check=True,
                )
        shutil.rmtree(source)
        image = dict(stage("cpu"))
        environment = dict(
            pair.split("=")
            for pair in shlex.split(moved(image["ENV"]).replace("$PATH", os.defpath))
        )
        user = int(image["USER"])
        assert user != 0
        for volume in moved(image["VOLUME"]).split():
            Path(volume).mkdir(0o700)
            os.chown(volume, user, user)
        assert environment["GRADWIRE_HOST"] == "0.0.0.0"
        environment |= {"GRADWIRE_HOST": "127.0.0.1", "GRADWIRE_PORT": "0"}
        as_user = [shutil.which("setpriv"), f"--reuid={user}", f"--regid={user}", "--clear-groups"]
        command = [*as_user, *json.loads(image["ENTRYPOINT"]), *json.loads(image["CMD"])]
        for version in (1, 2):  # The key and the data outlive a container.
            with serving(command=command, **environment) as server:
                key = key or Path(environment["GRADWIRE_API_KEY_FILE"]).read_text().strip()
                server.put("models/c", 401, **counter())
                server.client.headers["Authorization"] = f"Bearer {key}"
                assert server.put("models/c", **counter())["version"] == version
                assert server.plans()["compiled"] > 0
                assert key not in server.log()
                probe = json.loads(image["HEALTHCHECK"].partition("CMD")[2])
                port = {"GRADWIRE_PORT": server.url.rpartition(":")[2]}
                subprocess.run([*as_user, *probe], env=environment | port, cwd=root, check=True)
