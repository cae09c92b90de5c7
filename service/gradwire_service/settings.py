"""Every setting, each a flag of `gradwire serve` and a GRADWIRE_ environment variable."""

import contextlib
import dataclasses
import functools
import ipaddress
import os
import re
import secrets
import tempfile
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, SecretStr, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from gradwire.cores import usable_cores
from gradwire.limits import Limits

_CORE = Limits()
# A second @ means a password that is not encoded, whose end would be logged as a host's name.
_DATABASE_URL = re.compile(r"postgres(ql)?://([^@/]*@)?[^@?]*(\?|$)")
_STORAGE_URL = re.compile(r"s3://[\w.-]+(/[^?#@]*)?|file:///[^?#]*")


def usable_memory(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """The machine's memory, or less where the container has a limit."""
    paths = (cgroups / "memory.max", cgroups / "memory/memory.limit_in_bytes")  # v2, v1
    limits = [path.read_text().strip() for path in paths if path.exists()]
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(int(limit) for limit in limits if limit.isdigit())])


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="GRADWIRE_", env_ignore_empty=True, frozen=True)

    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(
        8000, ge=0, le=65535, description="The port to listen on; 0 picks a free one."
    )
    backend: Literal["cpu", "gpu"] = Field("cpu", description="Where programs run: cpu or gpu.")
    devices: str = Field(
        "0", pattern=r"^[0-9]{1,3}(,[0-9]{1,3})*$", description="The GPUs to use, such as 0,1."
    )
    tf32: bool = Field(False, description="Whether a GPU may round float32 products to TF32.")
    workers: PositiveInt = Field(
        default_factory=usable_cores, description="Worker processes; by default one a core or GPU."
    )
    compile: Literal["auto", "always", "never"] = Field(
        "auto", description="When programs are compiled: auto, always or never."
    )
    api_key: SecretStr | None = Field(
        None, min_length=1, description="Keys, with commas between; needed beyond loopback."
    )

    api_key_file: Path | None = Field(
        None, description="A file of more keys, made with a random one if it is missing."
    )
    predict_key: SecretStr | None = Field(
        None, description="Keys that may only predict and read the metrics."
    )
    cors_origins: str = Field("", description="Origins whose pages may call, with commas between.")
    log: Literal["events", "requests"] = Field(
        "events", description="What is logged: events and failures, or also all requests."
    )
    keep_alive_seconds: PositiveFloat = Field(
        75, description="How long an idle connection stays open."
    )
    data_dir: Path = Field(
        Path("gradwire-data"), description="Where models, datasets and jobs are kept."
    )
    database_url: SecretStr | None = Field(
        None, description="A postgresql:// URL, for a catalogue that replicas share."
    )
    storage_url: str | None = Field(
        None, description="An s3:// or file:// URL, for the files that replicas share."
    )
    role: Literal["all", "serve", "train"] = Field(
        "all", description="all; serve, to run no jobs; or train, for a replica that is for jobs."
    )

    max_body_bytes: PositiveInt = Field(64 << 20, description="The size of a request body.")
    max_upload_bytes: PositiveInt = Field(
        2 << 30, description="The size of an uploaded file, also unpacked."
    )
    max_json_depth: PositiveInt = Field(64, le=256, description="The nesting of a request's JSON.")
    max_rank: PositiveInt = Field(_CORE.max_rank, le=24, description="The axes of a tensor.")
    max_program_bytes: PositiveInt = Field(
        _CORE.max_program_bytes, description="The size of a program's text."
    )
    max_graph_nodes: PositiveInt = Field(
        _CORE.max_graph_nodes, description="A program's graph nodes, after transforms."
    )
    max_memory_bytes: PositiveInt = Field(
        _CORE.max_memory_bytes, description="One request's working memory."
    )
    max_reply_bytes: PositiveInt = Field(
        _CORE.max_reply_bytes, description="The size of a reply's tensors, before encoding."
    )
    max_flops: PositiveInt = Field(_CORE.max_flops, description="One request's arithmetic.")
    max_seconds: PositiveFloat = Field(60, description="One request's time, waiting included.")
    max_total_bytes: PositiveInt = Field(
        default_factory=lambda: usable_memory() // 2,
        description="The memory of all requests together; by default half of what is usable.",
    )
    max_wait_seconds: PositiveFloat = Field(
        10, description="One request's wait for a thread or for memory."
    )
    max_idle_seconds: PositiveFloat = Field(
        30, description="The time a client has to send its headers, or to move 64 KiB."
    )
    max_connections: PositiveInt = Field(4096, description="The connections that one worker holds.")
    max_queue: PositiveInt = Field(256, description="Long requests that one worker holds at once.")
    max_jobs: PositiveInt = Field(
        default_factory=usable_cores,
        description="Jobs that run at once; by default one a usable core, or two a GPU.",
    )
    max_cached_model_bytes: PositiveInt = Field(
        1 << 30, description="The weights that one worker keeps loaded."
    )
    max_cached_file_bytes: PositiveInt = Field(
        4 << 30, description="The files that a replica keeps in its data directory."
    )
    max_cached_plans: PositiveInt = Field(
        512, description="The plans that one worker keeps; a large one counts as several."
    )

    @model_validator(mode="before")
    @classmethod
    def _trainer_needs_one_worker(cls, given: dict[str, Any]) -> dict[str, Any]:
        """It answers only the probes. On GPUs there is still one a device."""
        is_trainer = given.get("role") == "train" and given.get("backend") != "gpu"
        return {"workers": 1} | given if is_trainer else given

    @model_validator(mode="after")
    def _needs_key_beyond_loopback(self) -> Self:
        for keys in filter(None, (self.api_key, self.predict_key)):
            if not all(key.strip() for key in keys.get_secret_value().split(",")):
                raise ValueError("a key is empty")
        if self.api_key or self.api_key_file:
            return self
        if self.predict_key or "*" in self.cors_origins:
            raise ValueError("--predict-key and --cors-origins '*' need an --api-key")
        if not is_loopback(self.host):
            raise ValueError(
                f"other machines can reach {self.host}, so set --api-key or GRADWIRE_API_KEY"
            )
        return self

    @model_validator(mode="after")
    def _names_both_stores_or_neither(self) -> Self:
        if (self.database_url is None) != (self.storage_url is None):
            raise ValueError("--database-url and --storage-url go together")
        if self.database_url and not _DATABASE_URL.match(self.database_url.get_secret_value()):
            raise ValueError("--database-url must look like postgresql://USER@HOST/DATABASE")
        if self.storage_url and not _STORAGE_URL.fullmatch(self.storage_url):
            raise ValueError(
                "--storage-url must look like s3://BUCKET/PREFIX or file:///FOLDER; "
                "credentials and the endpoint go in the AWS_ variables"
            )
        return self

    def with_key_from_file(self) -> "Settings":
        if self.api_key_file is None:
            return self
        if not self.api_key_file.exists():
            self.api_key_file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=self.api_key_file.parent) as file:
                print(secrets.token_urlsafe(32), file=file, flush=True)
                os.fsync(file.fileno())
                with contextlib.suppress(FileExistsError):  # Another replica was first.
                    os.link(file.name, self.api_key_file)
        given = [self.api_key.get_secret_value()] if self.api_key else []
        keys = ",".join([*given, *self.api_key_file.read_text().split()]) or " "
        return Settings.model_validate(dict(self) | {"api_key": keys})

    @property
    def stores(self) -> str:
        return "the shared stores" if self.database_url else f"the data directory {self.data_dir}"

    @functools.cached_property
    def work_bytes(self) -> int:
        """The part of `max_total_bytes` that is for computing. The rest is for bodies."""
        return self.max_total_bytes * 2 // 3

    @functools.cached_property
    def limits(self) -> Limits:
        return Limits(**{one.name: getattr(self, one.name) for one in dataclasses.fields(Limits)})
