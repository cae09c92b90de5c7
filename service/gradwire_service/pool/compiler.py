"""Compiles in a process of its own, which is recycled, so that a worker only loads the code."""

import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

from gradwire_service.pool import children

_JOBS_PER_PROCESS = 500  # LLVM keeps a little of each.
_MOST_SECONDS = 120


class CompilerProcess:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None
        self._jobs = 0

    def __call__(self, function: Callable[..., Any], *args: object) -> Any:
        with self._lock:
            if self._child and (self._jobs >= _JOBS_PER_PROCESS or self._child.poll() is not None):
                children.end(self._child)
                self._child = None
            if not self._child:
                self._child, self._jobs = children.spawn(__name__, replies=True), 0
            child, self._jobs = self._child, self._jobs + 1
            watchdog = threading.Timer(_MOST_SECONDS, child.kill)
            watchdog.daemon = True
            watchdog.start()
            try:
                children.send(child.stdin, (function, args))
                assert child.stdout
                return pickle.load(child.stdout)
            except BaseException:
                self._jobs = _JOBS_PER_PROCESS
                raise
            finally:
                watchdog.cancel()


def main() -> None:
    for function, args in children.messages_from_parent():
        children.send(sys.stdout.buffer, function(*args))


if __name__ == "__main__":
    main()
