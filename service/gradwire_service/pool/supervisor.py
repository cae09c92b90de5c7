"""Owns the listening socket, deals connections out to the workers, and replaces any that fail."""

import contextlib
import selectors
import signal
import socket
import sys
import time

from gradwire_service.pool import children
from gradwire_service.pool.heartbeat import HEARTBEAT_SECONDS, Beat
from gradwire_service.settings import Settings

_WORKER, _TRAINER = "gradwire_service.pool.worker", "gradwire_service.training.job_process"
_LATE_SECONDS = 1.0  # A worker this quiet gets no new connections, if there is another.
_HUNG_SECONDS = 15.0
_START_SECONDS = 60.0
_RETRY_SECONDS = 1.0


class StartError(Exception):
    pass


def _say(message: str) -> None:
    print(f"gradwire: {message}", file=sys.stderr, flush=True)


class _Child:
    """Over `channel` go connections one way, and heartbeats the other."""

    def __init__(self, module: str, settings: Settings) -> None:
        self.channel, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
        with theirs:
            self.process = children.spawn(module, [theirs.fileno()])
            children.send(self.process.stdin, (settings, theirs.fileno()))
        self.channel.setblocking(False)
        self.heard = time.monotonic()
        self.is_ready = False
        self.connections = self.models_with_jobs = 0

    def listen(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                self.connections, self.models_with_jobs = Beat.receive(self.channel)
                self.heard, self.is_ready = time.monotonic(), True

    @property
    def silence(self) -> float:
        return time.monotonic() - self.heard

    @property
    def is_hung(self) -> bool:
        return self.silence > (_HUNG_SECONDS if self.is_ready else _START_SECONDS)

    def take(self, connection: socket.socket) -> bool:
        try:
            socket.send_fds(self.channel, [b"."], [connection.fileno()])
        except OSError:
            return False
        self.connections += 1
        return True

    def end(self) -> None:
        children.end(self.process)
        self.channel.close()


class Supervisor:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._workers: list[_Child] = []
        self._trainers: list[_Child] = []
        self._waiting: socket.socket | None = None  # Accepted, but no worker could take it yet.
        self._stops = 0
        self._is_announced = False

    def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._note_stop)
        try:
            with self._listen() as listener:
                self._workers = [
                    _Child(_WORKER, self._settings) for _ in range(self._settings.workers)
                ]
                while not self._stops:
                    self._wait(listener)
                    self._deal(listener)
                    self._replace_failed()
                    self._staff_jobs()
                    self._announce(listener)
                self._deal(listener)
            self._drain()
        finally:
            for child in self._children:
                child.end()

    @property
    def _children(self) -> list[_Child]:
        return [*self._workers, *self._trainers]

    def _note_stop(self, *_: object) -> None:
        self._stops += 1

    def _listen(self) -> socket.socket:
        host, port = self._settings.host, self._settings.port
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            listener = socket.create_server((host, port), family=family, backlog=2048)
        except OSError as error:
            raise StartError(f"cannot listen on {host} port {port}: {error.strerror}") from None
        listener.setblocking(False)
        return listener

    def _wait(self, listener: socket.socket) -> None:
        with selectors.PollSelector() as selector:
            for child in self._children:
                selector.register(child.channel, selectors.EVENT_READ, child)
            if not self._waiting:
                selector.register(listener, selectors.EVENT_READ)
            for key, _ in selector.select(0.002 if self._waiting else HEARTBEAT_SECONDS):
                if key.data:
                    key.data.listen()

    def _deal(self, listener: socket.socket) -> None:
        """Give each connection to the worker that has the fewest."""
        for _ in range(256):  # A flood of connections must not keep the workers unwatched.
            try:
                self._waiting = self._waiting or listener.accept()[0]
            except OSError:
                return
            ready = [worker for worker in self._workers if worker.is_ready]
            if not self._is_announced:  # The first to start would get them all.
                return
            ready.sort(key=lambda worker: (worker.silence > _LATE_SECONDS, worker.connections))
            if not any(worker.take(self._waiting) for worker in ready):
                return
            self._waiting.close()
            self._waiting = None

    def _replace_failed(self) -> None:
        for position, worker in enumerate(self._workers):
            has_died = worker.process.poll() is not None
            if not has_died and not worker.is_hung:
                continue
            if not self._is_announced:
                raise StartError("a worker failed to start; its message is above")
            if worker.is_ready or worker.silence > _RETRY_SECONDS:
                _say(f"worker {worker.process.pid} {'died' if has_died else 'hung'}; replacing it")
                worker.end()
                self._workers[position] = _Child(_WORKER, self._settings)

    def _staff_jobs(self) -> None:
        """Keep a process for each model that has jobs. It ends by itself when none is left."""
        for trainer in list(self._trainers):
            has_ended = trainer.process.poll() is not None
            if (has_ended and trainer.silence > _RETRY_SECONDS) or trainer.is_hung:
                trainer.end()
                self._trainers.remove(trainer)
        wanted = max(worker.models_with_jobs for worker in self._workers)
        if len(self._trainers) < min(wanted, self._settings.max_jobs):
            self._trainers.append(_Child(_TRAINER, self._settings))

    def _announce(self, listener: socket.socket) -> None:
        if not self._is_announced and all(worker.is_ready for worker in self._workers):
            self._is_announced = True
            host, port = listener.getsockname()[:2]
            url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
            _say(f"ready on {url} with data in {self._settings.data_dir.resolve()}")

    def _drain(self) -> None:
        """Let the requests in flight finish. A second signal cuts that short."""
        deadline = time.monotonic() + self._settings.max_seconds + 5
        for child in self._children:
            child.process.terminate()
        while self._stops < 2 and time.monotonic() < deadline:
            if all(child.process.poll() is not None for child in self._children):
                return
            time.sleep(0.02)
