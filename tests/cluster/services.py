"""PostgreSQL, SeaweedFS and nginx on loopback, each ended by its process id."""

import contextlib
import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import uuid
from dataclasses import dataclass
from pathlib import Path

import httpx
import obstore
import psutil
import psycopg
from obstore.store import S3Store

from tests.servers import ENVIRONMENT, wait_for

ROOT = Path(__file__).parents[2]
PASSWORD, BUCKET = "pg-s3cret", "gradwire"
KEYS = {"access_key_id": "tests", "secret_access_key": "s3-s3cret"}
_DEBIANS = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")), reverse=True)
_PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin", *_DEBIANS])
PROGRAMS = {name: shutil.which(name, path=_PATH) for name in ("initdb", "postgres", "nginx")}
PROGRAMS["weed"] = os.environ.get("WEED") or shutil.which("weed")
_ports = iter(random.SystemRandom().sample(range(10_000, 30_000), 20_000))


def free_port():
    """Below the range that clients get theirs from, so that it is still free after a restart."""
    for port in _ports:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free")


class Service(contextlib.AbstractContextManager):
    stop_signal = signal.SIGKILL

    def __init__(self):
        self.folder, self.port, self.options = (
            Path(tempfile.mkdtemp()),
            free_port(),
            {"env": ENVIRONMENT},
        )

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        with (self.folder / "log").open("a") as log:
            self.process = psutil.Popen(
                list(map(str, self.command)),
                cwd=self.folder,
                stdout=log,
                stderr=log,
                **self.options,
            )
        wait_for(lambda: self.process.poll() is not None or self.is_ready(), 60)
        assert self.process.poll() is None, (self.folder / "log").read_text()

    def stop(self, number=None):
        if self.process.poll() is None:
            self.process.send_signal(number or self.stop_signal)
            self.process.wait(60)

    def answers(self, path="/"):
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{self.url}{path}", trust_env=False, verify=False)

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @contextlib.contextmanager
    def stopped(self, number=None):
        self.stop(number)
        try:
            yield
        finally:
            self.start()

    def hung(self):
        return paused(self.process)


@contextlib.contextmanager
def paused(process):
    process.suspend()  # First, so that it starts no more children.
    family = [process, *process.children(recursive=True)]

    def tell(number):
        for one in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                one.send_signal(number)

    tell(signal.SIGSTOP)
    try:
        yield
    finally:
        tell(signal.SIGCONT)


class Postgres(Service):
    stop_signal = signal.SIGINT  # Its fast shutdown. SIGQUIT is like a crash.

    def __init__(self):
        super().__init__()
        if os.geteuid() == 0:  # It refuses to run as root.
            self.options |= {"user": 65534, "group": 65534, "extra_groups": []}
            os.chown(self.folder, 65534, 65534)
        (self.folder / "password").write_text(PASSWORD)
        # In a locale that sorts otherwise than by code point, as most do.
        options = "-D data -U gradwire -A password --pwfile password -E UTF8 --locale C --no-sync"
        options += " --locale-provider icu --icu-locale en"
        subprocess.check_output(
            [PROGRAMS["initdb"], *options.split()], cwd=self.folder, **self.options
        )
        self.command = [PROGRAMS["postgres"], "-D", "data", "-h", "127.0.0.1", "-k", ""]
        self.command += ["-p", self.port]

    def url_of(self, database):
        return f"postgresql://gradwire:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def is_ready(self):
        return psycopg.pq.PGconn.ping(self.url_of("postgres").encode()) == psycopg.pq.Ping.OK

    def new_database(self, template="template1"):
        with psycopg.connect(self.url_of("postgres"), autocommit=True) as connection:
            connection.execute(
                f"CREATE DATABASE {(name := f'd{uuid.uuid4().hex}')} TEMPLATE {template}"
            )
        return self.url_of(name)


class _Weed(Service):
    def _run(self, role, flags, parts):
        flags |= {"ip.bind": "127.0.0.1"}
        self.command = [PROGRAMS["weed"], role, *(f"-{k}={v}" for k, v in flags.items())]
        self._sockets = [Path(f"/tmp/seaweedfs-{part}-grpc-{n}.sock") for part, n in parts.items()]

    def stop(self, number=None):
        super().stop(number)
        for path in self._sockets:  # It has no flag that would put them in its folder.
            path.unlink(missing_ok=True)


class Filer(_Weed):
    """What holds the objects. It takes no writes for its first 15 seconds, so it is never ended."""

    def __init__(self):
        super().__init__()
        grpc = {part: free_port() for part in ("master", "volume", "filer")}
        self.address = f"127.0.0.1:{self.port}.{grpc['filer']}"
        flags = {
            "dir": ".",
            "ip": "127.0.0.1",
            "master.telemetry": "false",
            "master.port": free_port(),
            "master.volumeSizeLimitMB": 1024,
            "volume.port": free_port(),
            "volume.max": 64,
            "filer": "true",
            "filer.port": self.port,
            "filer.localSocket": self.folder / "socket",
        }
        self._run("server", flags | {f"{part}.port.grpc": n for part, n in grpc.items()}, grpc)

    def is_ready(self):
        return self.answers()


class Seaweed(_Weed):
    """The S3 server in front of it. As in compose, its first write makes the bucket."""

    def __init__(self, filer):
        super().__init__()
        self.options = {"env": ENVIRONMENT | {f"AWS_{k.upper()}": v for k, v in KEYS.items()}}
        flags = {"filer": filer.address, "localSocket": self.folder / "socket"}
        ports = {"port": self.port, "port.grpc": free_port(), "port.iceberg": 0}
        self._run("s3", flags | ports, {"s3": ports["port.grpc"]})
        self.config = KEYS | {"endpoint": self.url, "region": "us-east-1"}

    def store(self, url):
        return S3Store.from_url(
            url,
            config=self.config,
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )

    def is_ready(self):
        with contextlib.suppress(obstore.exceptions.BaseError, OSError):
            # It is the first write that may begin the filer's warm-up.
            return all(self.store(f"s3://{BUCKET}").put("ready", b"-") for _ in range(2))


class Nginx(Service):
    """With the configuration that compose uses."""

    stop_signal = signal.SIGTERM

    def __init__(self, ports):
        super().__init__()
        self.folder.chmod(0o755)
        text = (ROOT / "deploy/cluster/nginx.conf").read_text().replace("/tmp", str(self.folder))
        (line,) = (line for line in text.splitlines() if "replica:8000" in line)
        servers = (line.replace("replica:8000", f"127.0.0.1:{port}") for port in ports)
        text = text.replace(line, "\n".join(servers))
        (self.folder / "conf").write_text(
            text.replace("listen 8000", f"listen 127.0.0.1:{self.port}")
        )
        self.command = [PROGRAMS["nginx"], "-e", "stderr", "-c", self.folder / "conf"]
        self.command += ["-g", "daemon off;"]

    def is_ready(self):
        return self.answers("/healthz")


@dataclass
class ClusterStores:
    """A new database, and a new prefix of the bucket or else a shared folder."""

    database_url: str
    storage_url: str
    seaweed: Seaweed
    kills = 3  # Each may leave a lease to run out.

    @classmethod
    def new(cls, postgres, seaweed, folder=None):
        place = folder.as_uri() if folder else f"s3://{BUCKET}/{uuid.uuid4().hex}"
        return cls(postgres.new_database(), place, seaweed)

    @property
    def environment(self):
        """With credentials and an endpoint, so that none are looked for."""
        aws = {f"AWS_{name.upper()}": value for name, value in self.seaweed.config.items()}
        urls = {
            "GRADWIRE_DATABASE_URL": self.database_url,
            "GRADWIRE_STORAGE_URL": self.storage_url,
        }
        return aws | urls

    @property
    def store(self):
        if self.storage_url.startswith("file:"):
            return obstore.store.from_url(self.storage_url)
        return self.seaweed.store(self.storage_url)

    def keys(self):
        return {one["path"] for one in self.store.list().collect()}

    def files(self):
        return {key for key in self.keys() if not key.endswith(("/owner", "/clock"))}

    def overwrite(self, key, change):
        self.store.put(key, change(bytes(self.store.get(key).bytes())))

    def sql(self, statement):
        with psycopg.connect(self.database_url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.description and cursor.fetchall()
