"""Starts the service's child processes, which never outlive their parent."""

import contextlib
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

_ONE_THREAD = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
# glibc would hand each large body back to the system, and fault its pages in again for the next.
_KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}


def spawn(
    module: str, keep_fds: Sequence[int] = (), replies: bool = False, env: Mapping[str, str] = {}
) -> "subprocess.Popen[bytes]":
    """Run a module's `main` in a fresh interpreter. Its own process group keeps Ctrl-C from it."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "gradwire_service.pool.launch", module],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE if replies else None,
        pass_fds=keep_fds,
        env=_KEEP_FREED_MEMORY | {**os.environ, **env} | dict.fromkeys(_ONE_THREAD, "1"),
        process_group=0,
    )


def send(pipe: IO[bytes] | None, message: object) -> None:
    assert pipe
    pickle.dump(message, pipe)
    pipe.flush()


def end(child: "subprocess.Popen[bytes]") -> None:
    child.kill()
    child.wait()
    for pipe in filter(None, (child.stdin, child.stdout)):
        with contextlib.suppress(BrokenPipeError):
            pipe.close()


def messages_from_parent() -> Iterator[Any]:
    """Give what the parent sends, and end this process as soon as the parent has gone."""
    inbox = queue.SimpleQueue[Any]()

    def listen() -> None:
        # Not sys.stdin, whose lock this thread would hold while the interpreter shuts down.
        with open(0, "rb", closefd=False) as pipe:
            try:
                while True:
                    inbox.put(pickle.load(pipe))
            finally:
                os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    return iter(inbox.get, None)
