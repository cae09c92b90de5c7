"""A process that runs background jobs, one at a time, until none is left."""

import contextlib
import os
import signal
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from sqlalchemy import Connection, Row

from gradwire.backends import open_backend
from gradwire.errors import DeviceError, GradwireError, StoppedError
from gradwire.programs.runner import Entry, Runner, Traceable
from gradwire.training import Result, Training
from gradwire_service import metrics
from gradwire_service.board import Board
from gradwire_service.budget import Reservation
from gradwire_service.logs import log
from gradwire_service.pool.cores import CoreShare
from gradwire_service.pool.heartbeat import join_supervisor
from gradwire_service.problems import InternalError, StoreAway, details_of
from gradwire_service.settings import Settings
from gradwire_service.store import jobs
from gradwire_service.store.database import AWAY
from gradwire_service.store.datasets import Dataset
from gradwire_service.store.models import Models
from gradwire_service.store.opening import open_storage
from gradwire_service.store.storage import Storage
from gradwire_service.store.versions import Version
from gradwire_service.training import runs
from gradwire_service.training.requests import TrainRequest
from gradwire_service.wire.encode import spelled

Outcome = TypeVar("Outcome")
_REPORT_SECONDS = 0.25
_CHECKPOINT_SECONDS = 1.0
_CHECKPOINT_SHARE = 0.05  # Of the time, at most, so that a large model's are further apart.
_MOST_ATTEMPTS = 20
_IDLE_SECONDS = 2.0


def _run_only_when_idle() -> None:
    """Any other thread takes the core from this one at once, which no niceness achieves."""
    with contextlib.suppress(OSError):  # A sandbox may refuse.
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))


# For the long work. It may starve, so no transaction is begun on it.
_IDLE_THREAD = ThreadPoolExecutor(1, initializer=_run_only_when_idle)


def _idly(work: Callable[..., Outcome], *args: Any) -> Outcome:
    return _IDLE_THREAD.submit(work, *args).result()


class _JobRunner(Runner):
    def __init__(self, settings: Settings, board: Board) -> None:
        super().__init__(settings.limits, open_backend(settings.backend, settings.tf32))
        self.memory = Reservation.for_work(board, settings)
        self.stop, self._compiles = bytearray(1), settings.compile != "never"

    def entry(self, key: Traceable, compiled: bool = False) -> Entry:
        entry = (
            super().entry(key)
            if self._compiles
            else self.remembered((Entry, key), lambda: Entry(key, self.limits, self.backend))
        )
        self.memory.grow(entry.plan.cost.peak_bytes, float("inf"), self.stop)
        return entry


class _Job:
    """The caller holds the model's turn. While a store is away, training goes on unrecorded."""

    def __init__(
        self,
        settings: Settings,
        board: Board,
        storage: Storage,
        job_id: str,
        model_id: str,
        leaving: threading.Event,
    ) -> None:
        self._storage, self._id, self._model_id, self._leaving = storage, job_id, model_id, leaving
        self._models, self._runner = Models(storage, 1), _JobRunner(settings, board)
        self._board = board
        self._owner, self._epochs_told = uuid.uuid4().hex, 0

    def run(self) -> None:
        if (job := self._claim()) is None:
            return
        over = threading.Event()
        threading.Thread(target=self._watch, args=(over,), daemon=True).start()
        try:
            self._train(job)
        except StoppedError:
            pass
        except DeviceError as error:  # A new process takes the job up from its checkpoint.
            log.error("%s", error)
            sys.exit(1)
        except Exception as error:
            with self._storage.writing() as connection:
                unused = jobs.end(
                    connection, self._id, "failed", {"error": details_of(error)}, self._owner
                )
            self._storage.release(unused)
            metrics.count(self._board, "job_failures")
            log.warning("a job failed", extra={"fields": {"job": self._id}})
        finally:
            over.set()
            self._runner.memory.release()

    def _claim(self) -> Row[Any] | None:
        """From now on, a process that had the job before can write nothing."""
        with self._storage.writing() as connection:
            job = jobs.find(connection, self._id)
            mine = {"state": "running", "owner": self._owner, "attempts": job.attempts + 1}
            has_turn = self._storage.database.still_holds(connection, self._model_id)
            return job if has_turn and jobs.change(connection, self._id, **mine) else None

    def _watch(self, over: threading.Event) -> None:
        """Stop the native code soon after a cancellation, however long a step is."""
        seen = AWAY  # A cluster's generation is known only to its workers.
        while not over.wait(_REPORT_SECONDS):
            if (generation := self._storage.database.generation()) == seen != AWAY:
                continue
            seen = generation
            with contextlib.suppress(StoreAway), self._storage.glancing() as connection:
                if not jobs.is_run_by(connection, self._id, self._owner):
                    assert self._runner.stop is not None
                    self._runner.stop[0] = 1

    def _change(self, connection: Connection, **fields: Any) -> None:
        has_turn = self._storage.database.still_holds(connection, self._model_id)
        if not (has_turn and jobs.change(connection, self._id, self._owner, **fields)):
            raise StoppedError

    def _patiently(self, step: Callable[[], Outcome]) -> Outcome:
        while True:
            with contextlib.suppress(StoreAway):
                return step()
            self._runner.check_stop()
            if self._leaving.wait(_REPORT_SECONDS):
                raise StoppedError

    def _train(self, job: Row[Any]) -> None:
        if job.attempts >= _MOST_ATTEMPTS:
            raise InternalError(
                "the job's process keeps dying", "give it more memory, or a smaller batch"
            )
        request = TrainRequest.model_validate(job.request)
        base, training = self._patiently(lambda: self._resume(request))
        self._epochs_told = len(training.progress.history)
        self._run_to_end(training)
        result = training.result()
        self._patiently(lambda: self._finish(training, base, request, result))
        metrics.count_run(self._board, result.steps)

    def _resume(self, request: TrainRequest) -> tuple[Version, Training]:
        storage = self._storage
        with storage.reading() as connection:
            job, files = jobs.find(connection, self._id), jobs.files_of(connection, self._id)
        loaded = self._models.load(job.model, job.base or request.version)
        base = loaded.version.as_of(job.default_moves)
        with storage.writing() as connection:
            self._change(connection, base=base.number, default_moves=base.default_moves)
        saved = files.pop("checkpoint", None)
        training = runs.begin(storage, loaded.model, request, files, self._runner)
        if saved:
            arrays = storage.read(saved.blob)
            training.restore(job.checkpoint, [arrays[str(n)] for n in range(len(arrays))])
        return base, training

    def _finish(
        self, training: Training, base: Version, request: TrainRequest, result: Result
    ) -> None:
        with (
            self._models.drafting(result.model) as draft,
            self._reporting(training, draft.blob, is_last=True) as connection,
        ):
            reply = runs.commit(connection, draft, base, request, result)
            del reply["history"]
            draft.removed += jobs.end(connection, self._id, "succeeded", reply, self._owner)

    def _run_to_end(self, training: Training) -> None:
        report_at, checkpoint_at = 0.0, time.monotonic() + _CHECKPOINT_SECONDS
        chunks = training.chunks()
        while _idly(next, chunks, None):
            now, leaving = time.monotonic(), self._leaving.is_set()
            if now >= checkpoint_at or leaving:
                with contextlib.suppress(StoreAway):
                    self._checkpoint(training)
                took = time.monotonic() - now
                checkpoint_at = now + max(_CHECKPOINT_SECONDS, took / _CHECKPOINT_SHARE)
            elif now >= report_at:
                with contextlib.suppress(StoreAway), self._reporting(training):
                    pass
                report_at = time.monotonic() + _REPORT_SECONDS
            if leaving:
                raise StoppedError

    @contextlib.contextmanager
    def _reporting(
        self, training: Training, *naming: str, is_last: bool = False, **fields: Any
    ) -> Iterator[Connection]:
        """A transaction that records the progress, if the job is still this process's."""
        progress = training.progress
        with self._storage.writing(*naming, quietly=not is_last) as connection:
            self._change(connection, steps=progress.steps, **fields)
            records = spelled(progress.history[self._epochs_told :])
            jobs.set_history(connection, self._id, self._epochs_told, records)
            yield connection
        self._epochs_told = len(progress.history)

    def _checkpoint(self, training: Training) -> None:
        progress, arrays = training.checkpoint()
        adding = self._storage.adding({str(n): x for n, x in enumerate(arrays)})
        with contextlib.ExitStack() as stack:
            blob = _idly(stack.enter_context, adding)
            with self._reporting(training, blob, checkpoint=progress, attempts=0) as connection:
                replaced = jobs.set_file(connection, self._id, "checkpoint", Dataset(blob, None))
        _idly(self._storage.release, replaced)


def main() -> None:
    settings, heartbeat, board = join_supervisor()
    os.nice(19)  # Serving comes first.
    leaving = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: leaving.set())
    heartbeat.keep_beating(CoreShare(settings, board).update)
    try:
        storage, last_seen = open_storage(settings), time.monotonic()
    except GradwireError as error:
        log.error("cannot use %s: %s", settings.stores, error)
        sys.exit(1)
    while not leaving.is_set() and time.monotonic() - last_seen < _IDLE_SECONDS:
        with contextlib.suppress(StoreAway):
            with storage.glancing() as connection:
                waiting = jobs.next_in_line(connection)
            for job_id, model_id in waiting:
                with storage.database.try_lock(model_id) as held:
                    if held and not leaving.is_set():
                        _Job(settings, board, storage, job_id, model_id, leaving).run()
                last_seen = time.monotonic()
        time.sleep(0.2 if storage.database.is_remote else 0.02)
