"""Owns the listening socket, deals connections out to the workers, and replaces what fails."""

import contextlib
import resource
import selectors
import signal
import socket
import time
from collections import deque

from gradwire_service import logs, metrics
from gradwire_service.board import Board, create_file
from gradwire_service.logs import log
from gradwire_service.pool import children, devices
from gradwire_service.pool.heartbeat import HEARTBEAT_SECONDS, Beat
from gradwire_service.problems import Problem, QueueFull, Unavailable, problem_reply
from gradwire_service.settings import Settings

_WORKER, _TRAINER = "gradwire_service.worker", "gradwire_service.training.job_process"
_LATE_SECONDS = 1.0  # A worker this quiet gets no new connections.
_HUNG_SECONDS = 8.0
_START_SECONDS = 60.0
_RETRY_SECONDS = 1.0
_PATIENCE_SECONDS = 3.0  # How long a connection waits for a worker before it is refused.
_MOST_HELD = 512


class StartError(Exception):
    pass


class _Child:
    """Over `channel` go connections one way, and heartbeats the other."""

    def __init__(self, module: str, settings: Settings, board: Board, row: int) -> None:
        self.channel, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
        self._board, self.row = board, row
        with theirs:
            descriptors = [theirs.fileno(), board.descriptor]
            self.process = children.spawn(
                module, descriptors, env=devices.environment(settings, row - 1)
            )
            with contextlib.suppress(BrokenPipeError):  # It has been killed already.
                children.send(self.process.stdin, (settings, *descriptors, row))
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

    @property
    def has_ended(self) -> bool:
        return self.process.poll() is not None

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
        self._board.clear_gauges(self.row)


def _refuse(connection: socket.socket, error: Problem) -> None:
    status, body, headers = problem_reply(error)
    lines = [b"HTTP/1.1 %d " % status, *(b"%b: %b" % header for header in headers)]
    lines += [b"content-length: %d" % len(body), b"connection: close", b"", body]
    with connection, contextlib.suppress(OSError):
        connection.setblocking(False)
        connection.send(b"\r\n".join(lines))
        connection.recv(1 << 20)  # Unread bytes would turn the close into a reset.


class Supervisor:
    def __init__(self, settings: Settings) -> None:
        try:
            self._settings = settings.with_key_from_file()
        except OSError as error:
            raise StartError(
                f"cannot use the key file {settings.api_key_file}: {error.strerror}"
            ) from None
        self._board = Board(create_file(1 + settings.workers + settings.max_jobs))
        self._workers: list[_Child] = []
        self._trainers: list[_Child] = []
        self._held = deque[tuple[socket.socket, float]]()  # Accepted, and when, but not yet dealt.
        self._stops = 0
        self._is_announced = False

    def run(self) -> None:
        logs.set_up(self._settings.log)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._note_stop)
        with contextlib.suppress(ValueError, OSError):  # The children inherit it.
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        try:
            with self._listen() as listener:
                self._workers = [self._start(_WORKER, 1 + n) for n in range(self._settings.workers)]
                while not self._stops:
                    self._wait(listener)
                    self._accept(listener)
                    self._deal()
                    self._replace_failed()
                    self._staff_jobs()
                    self._announce(listener)
                self._accept(listener)
            self._drain()
        finally:
            for child in self._children:
                child.end()

    @property
    def _children(self) -> list[_Child]:
        return [*self._workers, *self._trainers]

    def _start(self, module: str, row: int) -> _Child:
        return _Child(module, self._settings, self._board, row)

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

    def _wait(self, listener: socket.socket | None) -> None:
        with selectors.PollSelector() as selector:
            for child in self._children:
                selector.register(child.channel, selectors.EVENT_READ, child)
            if listener and len(self._held) < _MOST_HELD:
                selector.register(listener, selectors.EVENT_READ)
            for key, _ in selector.select(
                0.005 if self._held or not listener else HEARTBEAT_SECONDS
            ):
                if key.data:
                    key.data.listen()

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while len(self._held) < _MOST_HELD:
                self._held.append((listener.accept()[0], time.monotonic()))

    def _deal(self) -> None:
        """Give each connection to the worker that has the fewest."""
        # Until all have started, the first would get them all.
        awake = [
            one
            for one in self._workers
            if self._is_announced and one.is_ready and one.silence < _LATE_SECONDS
        ]
        while self._held:
            connection, accepted = self._held[0]
            roomy = [one for one in awake if one.connections < self._settings.max_connections]
            if any(one.take(connection) for one in sorted(roomy, key=lambda one: one.connections)):
                connection.close()
            elif time.monotonic() - accepted < _PATIENCE_SECONDS:
                return
            elif awake:
                _refuse(
                    connection,
                    QueueFull(
                        "there are too many connections",
                        "try again, or raise the setting max_connections",
                    ),
                )
            else:
                _refuse(connection, Unavailable("no worker is ready", "try again shortly"))
            self._held.popleft()

    def _replace_failed(self) -> None:
        for position, worker in enumerate(self._workers):
            if not (worker.has_ended or worker.is_hung):
                continue
            if not self._is_announced:
                raise StartError("a worker failed to start; its message is above")
            if worker.is_ready or worker.silence > _RETRY_SECONDS:
                log.warning(
                    "worker %d %s; replacing it",
                    worker.process.pid,
                    "died" if worker.has_ended else "hung",
                )
                metrics.count(self._board, "worker_restarts")
                worker.end()
                self._workers[position] = self._start(_WORKER, worker.row)

    def _staff_jobs(self) -> None:
        """Keep a process for each model that has jobs. It ends by itself when none is left."""
        for trainer in list(self._trainers):
            if (trainer.has_ended and trainer.silence > _RETRY_SECONDS) or trainer.is_hung:
                trainer.end()
                self._trainers.remove(trainer)
        wanted = max(worker.models_with_jobs for worker in self._workers)
        if len(self._trainers) < min(wanted, self._settings.max_jobs):
            taken = {0, *(child.row for child in self._children)}
            self._trainers.append(self._start(_TRAINER, min(set(range(len(taken) + 1)) - taken)))

    def _announce(self, listener: socket.socket) -> None:
        if not self._is_announced and all(worker.is_ready for worker in self._workers):
            self._is_announced = True
            host, port = listener.getsockname()[:2]
            url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
            log.info("ready on %s with data in %s", url, self._settings.data_dir.resolve())

    def _drain(self) -> None:
        """Let every request that has been accepted finish. A second signal cuts that short."""
        deadline = time.monotonic() + self._settings.max_seconds + 5
        while self._held:
            self._deal()
            self._wait(None)
        for child in self._children:
            child.process.terminate()
        while self._stops < 2 and time.monotonic() < deadline:
            if all(child.has_ended or child.is_hung for child in self._children):
                return
            self._wait(None)
