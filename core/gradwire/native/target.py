"""The processor that code is compiled for."""

import functools
from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str = ""

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @functools.cached_property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512bw") else 32 if self.has("avx") else 16

    @property
    def vector_registers(self) -> int:
        return 32 if self.is_arm or self.vector_bytes == 64 else 16

    @property
    def has_few_registers(self) -> bool:
        return self.vector_registers < 32

    @property
    def converts_float16(self) -> bool:
        return self.is_arm or self.has("f16c")


@functools.cache
def host() -> Target:
    from llvmlite import binding  # A process that only interprets need not load LLVM.

    features = binding.get_host_cpu_features().flatten()
    return Target(binding.get_process_triple(), binding.get_host_cpu_name(), features)
