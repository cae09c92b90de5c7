"""Starts real servers on loopback, and ends them by their process ids."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import httpx
import numpy as np
import psutil
import safetensors.numpy
from prometheus_client.parser import text_string_to_metric_families

COMMAND = [str(Path(sys.executable).with_name("gradwire")), "serve"]
IS_THOROUGH = bool(os.environ.get("THOROUGH"))
ENVIRONMENT = {
    name: value for name, value in os.environ.items() if not name.startswith(("GRADWIRE_", "AWS_"))
}


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return found


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def plain(value):
    """Give arrays as JSON tensors."""
    if isinstance(value, np.ndarray):
        return {"dtype": value.dtype.name, "shape": value.shape, "data": value.ravel().tolist()}
    return {key: plain(item) for key, item in value.items()} if isinstance(value, dict) else value


def array(tensor):
    return np.array(tensor["data"], tensor["dtype"]).reshape(tensor["shape"])


@dataclass
class Server:
    process: psutil.Popen
    folder: Path
    url: str = ""
    client: httpx.Client | None = None

    def log(self):
        return (self.folder / "log").read_text()

    def workers(self):
        return [
            one
            for one in self.process.children()
            if not has_ended(one) and one.cmdline()[-1].endswith("worker")
        ]

    def compute(self, program, **fields):
        return self.client.post("/v1/compute", json={"program": program, **fields})

    def send(self, method, path, status=None, **request):
        """Give the reply's JSON, after checking that its status is `status`, or a success."""
        reply = self.client.request(method, "/v1/" + path, **request)
        assert reply.status_code == status if status else reply.is_success, reply.text
        return reply.json() if reply.content else None

    def put(self, path, status=None, **fields):
        return self.send("PUT", path, status, json=plain(fields))

    def post(self, path, status=None, **fields):
        return self.send("POST", path, status, json=plain(fields))

    def get(self, path, status=None, **query):
        return self.send("GET", path, status, params=query)

    def weights(self, model, **query):
        reply = self.client.get(f"/v1/models/{model}/weights", params=query)
        return safetensors.numpy.load(reply.raise_for_status().content)

    def finished(self, job, seconds=60):
        ended = ("succeeded", "failed", "cancelled")
        return wait_for(lambda: (now := self.get(f"jobs/{job}"))["state"] in ended and now, seconds)

    def kill(self):
        """End every process at once, as a power cut would."""
        processes = [self.process, *self.process.children(recursive=True)]
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        wait_for(lambda: all(map(has_ended, processes)))

    def metrics(self):
        """Give each sample under its name and its labels' values, read on a new connection."""
        text = httpx.get(f"{self.url}/metrics", timeout=30, verify=False).raise_for_status().text
        samples = (one for family in text_string_to_metric_families(text) for one in family.samples)
        return {
            (one.name, *(one.labels[key] for key in sorted(one.labels))): one.value
            for one in samples
        }

    def plans(self):
        return self.client.get("/v1/info").json()["plans"]


@contextlib.contextmanager
def serving(*flags, command=COMMAND, **environment):
    with tempfile.TemporaryDirectory() as folder, open(Path(folder) / "log", "w") as log:
        defaults = {"GRADWIRE_PORT": "0", "GRADWIRE_WORKERS": "1"}
        process = psutil.Popen(
            [*command, *map(str, flags)],
            env=ENVIRONMENT | defaults | environment,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stderr=log,
        )
        server = Server(process, Path(folder))
        try:
            wait_for(lambda: "ready on" in server.log() or process.poll() is not None)
            assert process.poll() is None, server.log()
            server.url = re.search(r"ready on (\S+)", server.log())[1]
            with httpx.Client(base_url=server.url, timeout=120, trust_env=False) as server.client:
                yield server
        finally:
            if process.poll() is None:
                process.terminate()
                process.wait(90)


@contextlib.contextmanager
def serving_together(*each_ones_flags, **environment):
    """Start several at once, and end them at once."""
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        servers = list(
            pool.map(lambda one: stack.enter_context(serving(*one, **environment)), each_ones_flags)
        )
        yield servers
        for server in servers:
            if server.process.poll() is None:
                server.process.terminate()
        for server in servers:
            server.process.wait(90)


@dataclass
class FolderStores:
    """Where servers keep things, for tests that tests/cluster runs again on its own stores."""

    folder: Path
    kills = 50 if IS_THOROUGH else 10

    @property
    def environment(self):
        return {"GRADWIRE_DATA_DIR": str(self.folder)}

    def files(self):
        return set(self.folder.glob("blobs/*")) - {self.folder / "blobs/spare"}

    def overwrite(self, path, change):
        path.write_bytes(change(path.read_bytes()))


def check_readme_call(server):
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    command, reply = re.search(r"```sh\n(curl .*?)```\s*```json\n(.*?)```", readme, re.S).groups()
    command = command.replace("http://127.0.0.1:8000", server.url)
    assert json.loads(subprocess.check_output(command, shell=True)) == json.loads(reply)
