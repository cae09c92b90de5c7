"""Every setting, each a flag of `gradwire serve` and a GRADWIRE_ environment variable."""

import dataclasses
import functools
import ipaddress
import math
import os
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, SecretStr, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from gradwire.limits import Limits

_CORE = Limits()


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that this process may run on, or fewer where its container has a quota."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # v2, v1
        if (cgroups / names[0]).exists():
            quota, period = " ".join((cgroups / name).read_text() for name in names).split()
            if quota.isdigit():
                return min(cores, math.ceil(int(quota) / int(period)))
    return cores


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
    backend: Literal["cpu"] = Field("cpu", description="Where programs run.")
    workers: PositiveInt = Field(
        default_factory=usable_cores, description="Worker processes; by default one a usable core."
    )
    compile: Literal["auto", "always", "never"] = Field(
        "auto", description="When programs are compiled: auto, always or never."
    )
    api_key: SecretStr | None = Field(
        None, min_length=1, description="The key that callers must send; needed beyond loopback."
    )

    data_dir: Path = Field(
        Path("gradwire-data"), description="Where models, datasets and jobs are kept."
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
    max_queue: PositiveInt = Field(256, description="Long requests that one worker holds at once.")
    max_jobs: PositiveInt = Field(
        default_factory=usable_cores,
        description="Jobs that run at once; by default one a usable core.",
    )
    max_cached_model_bytes: PositiveInt = Field(
        1 << 30, description="The weights that one worker keeps loaded."
    )
    max_cached_plans: PositiveInt = Field(
        512, description="The plans that one worker keeps; a large one counts as several."
    )

    @model_validator(mode="after")
    def _needs_key_beyond_loopback(self) -> Self:
        if self.api_key is None and not is_loopback(self.host):
            raise ValueError(
                f"other machines can reach {self.host}, so set --api-key or GRADWIRE_API_KEY"
            )
        return self

    @functools.cached_property
    def limits(self) -> Limits:
        return Limits(**{one.name: getattr(self, one.name) for one in dataclasses.fields(Limits)})
