"""What one computation may ask for."""

from dataclasses import dataclass

from gradwire.errors import LimitError

HIGHEST_RANK = 32  # NumPy's. Transforms add axes, so callers get less: see Limits.max_rank.


@dataclass(frozen=True)
class Limits:
    max_program_bytes: int = 64 << 10
    max_rank: int = 16
    max_graph_nodes: int = 100_000
    max_memory_bytes: int = 2 << 30
    max_reply_bytes: int = 256 << 20
    max_flops: int = 10**13

    def check(self, setting: str, what: str, amount: int, fix: str) -> None:
        limit = getattr(self, setting)
        if amount > limit:
            raise LimitError(
                f"{what} {amount:,}, past the limit of {limit:,}",
                f"{fix}, or raise the setting {setting}",
            )
