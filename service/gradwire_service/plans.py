"""A worker's plans: traced once for each computation, and compiled as `--compile` says."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from gradwire.backends import open_backend
from gradwire.limits import Limits
from gradwire.planning.backend import Backend
from gradwire.planning.cache import Cache
from gradwire.programs.runner import Entry, Traceable
from gradwire_service import metrics
from gradwire_service.board import Board
from gradwire_service.logs import log
from gradwire_service.pool.compiler import CompilerProcess
from gradwire_service.settings import Settings

_NODES_PER_PLAN = 500  # A larger graph takes more of the cache.
_MOST_WAITING = 16
_WORTH_WAITING_SECONDS = 0.3  # Compiling first is quicker than interpreting this much work.


class _Kept(Entry):
    def __init__(self, key: Traceable, limits: Limits, backend: Backend) -> None:
        super().__init__(key, limits, backend)
        self.uses = 0
        self.is_settled = False  # Compiled, or left to the interpreter for good.
        self.compiling = threading.Lock()


class Plans:
    def __init__(self, settings: Settings, board: Board) -> None:
        self._board = board
        self._mode, self._limits = settings.compile, settings.limits
        self.backend = open_backend(settings.backend, settings.tf32)
        if self._mode == "auto" and self.backend.compiles_first:
            self._mode = "always"
        self._entries = Cache[_Kept](settings.max_cached_plans)
        self.facts = Cache[Any](settings.max_cached_plans)
        self._compiler = CompilerProcess()
        self._background = ThreadPoolExecutor(1, "compile")
        self._waiting: set[_Kept] = set()
        self._counts = Counter[str]()

    def statistics(self) -> dict[str, int]:
        counts = {key: self._counts[key] for key in ("compiled", "failed")}
        return {"cached": len(self._entries), "waiting": len(self._waiting), **counts}

    def ready(self, key: Traceable) -> _Kept | None:
        """Give the entry if it can run with no tracing or compiling first."""
        entry = self._entries.get(key)
        if entry is None or entry.is_settled:
            return entry
        if self._must_compile(entry):
            return None
        self._note_use(entry)
        return entry

    def prepare(self, key: Traceable, compiled: bool) -> _Kept:
        entry = self._entries.get(key)
        if entry is None:
            entry = _Kept(key, self._limits, self.backend)
            entry.is_settled = self._mode == "never"
            entry = self._entries.put(key, entry, 1 + entry.plan.cost.nodes // _NODES_PER_PLAN)
        if compiled or self._must_compile(entry):
            self._compile(entry)
        self._note_use(entry)
        return entry

    def _must_compile(self, entry: _Kept) -> bool:
        return self._mode == "always" or entry.plan.cost.native_seconds * 4 > _WORTH_WAITING_SECONDS

    def _note_use(self, entry: _Kept) -> None:
        """A program that comes only once is not worth compiling."""
        entry.uses += 1
        if (
            entry.uses > 1
            and not entry.is_settled
            and entry not in self._waiting
            and len(self._waiting) < _MOST_WAITING
        ):
            self._waiting.add(entry)
            job = self._background.submit(self._compile, entry)
            job.add_done_callback(lambda _: self._waiting.discard(entry))

    def _compile(self, entry: _Kept) -> None:
        with entry.compiling:
            if entry.is_settled:
                return
            began = time.monotonic()
            try:
                entry.plan.compile(self._compiler)
                self._counts["compiled"] += entry.plan.is_compiled
                metrics.count(self._board, "compilations", entry.plan.is_compiled)
            except Exception:
                log.exception("a plan could not be compiled, and stays interpreted")
                self._counts["failed"] += 1
                metrics.count(self._board, "compilation_failures")
            metrics.count(self._board, "compilation_seconds", time.monotonic() - began)
            entry.is_settled = True
