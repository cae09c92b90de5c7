"""Compiles in a process of its own, which is recycled, so that a worker only loads the code."""

import contextlib
import pickle
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from gradwire_service.pool import children

_JOBS_PER_PROCESS = 500  # LLVM keeps a little of each.
_MOST_SECONDS, _HUNG_SECONDS, _START_SECONDS = 120, 8, 30
_IDLE_SECONDS = 3  # It holds some 30 MB, and starts again in a tenth of a second.


class _Child:
    """It sends None while it works, and is killed if it goes quiet, runs long or is not needed."""

    def __init__(self) -> None:
        self.process = children.spawn(__name__, replies=True)
        self.jobs, self._deadline = 0, time.monotonic() + _START_SECONDS
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while self.process.poll() is None and time.monotonic() < self._deadline:
            time.sleep(0.5)
        self.process.kill()
        self.process.wait()

    def compile(self, job: Any) -> Any:
        began, self.jobs = time.monotonic(), self.jobs + 1
        self._deadline = began + (_HUNG_SECONDS if self.jobs > 1 else _START_SECONDS)
        children.send(self.process.stdin, job)
        assert self.process.stdout
        while (code := pickle.load(self.process.stdout)) is None:
            self._deadline = min(time.monotonic() + _HUNG_SECONDS, began + _MOST_SECONDS)
        self._deadline = time.monotonic() + _IDLE_SECONDS
        return code


class CompilerProcess:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: _Child | None = None

    def _retire(self) -> None:
        if self._child:
            children.end(self._child.process)
            self._child = None

    def __call__(self, function: Callable[..., Any], *args: object) -> Any:
        with self._lock:
            if self._child and self._child.jobs < _JOBS_PER_PROCESS:
                with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):  # It has gone.
                    return self._child.compile((function, *args))
            self._retire()
            self._child = _Child()
            return self._child.compile((function, *args))


def main() -> None:
    with ThreadPoolExecutor(1) as thread:
        for job in children.messages_from_parent():
            work = thread.submit(*job)
            while wait([work], timeout=1).not_done:
                children.send(sys.stdout.buffer, None)
            children.send(sys.stdout.buffer, work.result())
