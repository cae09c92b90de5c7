"""A process that runs background jobs, one at a time, until none is left."""

import os
import signal
import sys
import threading
import time
import uuid
from typing import Any

from gradwire.backends import open_backend
from gradwire.errors import DeviceError, StoppedError
from gradwire.programs.runner import Entry, Runner, Traceable
from gradwire.training import Training
from gradwire_service import metrics
from gradwire_service.board import Board
from gradwire_service.budget import Reservation
from gradwire_service.logs import log
from gradwire_service.pool.cores import CoreShare
from gradwire_service.pool.heartbeat import join_supervisor
from gradwire_service.problems import InternalError, details_of
from gradwire_service.settings import Settings
from gradwire_service.store import jobs
from gradwire_service.store.datasets import Dataset
from gradwire_service.store.models import Models
from gradwire_service.store.storage import Storage
from gradwire_service.training import runs
from gradwire_service.training.requests import TrainRequest
from gradwire_service.wire.encode import spelled

_REPORT_SECONDS = 0.25
_CHECKPOINT_SECONDS = 1.0
_CHECKPOINT_SHARE = 0.05  # Of the time, at most, so that a large model's are further apart.
_MOST_ATTEMPTS = 20
_IDLE_SECONDS = 2.0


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
    """The caller holds the model's turn."""

    def __init__(
        self,
        settings: Settings,
        board: Board,
        storage: Storage,
        job_id: str,
        leaving: threading.Event,
    ) -> None:
        self._storage, self._id, self._leaving = storage, job_id, leaving
        self._models, self._runner = Models(storage, 1), _JobRunner(settings, board)
        self._board = board
        self._owner, self._epochs_told = uuid.uuid4().hex, 0

    def run(self) -> None:
        over = threading.Event()
        threading.Thread(target=self._watch, args=(over,), daemon=True).start()
        try:
            self._train()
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

    def _watch(self, over: threading.Event) -> None:
        """Stop the native code soon after a cancellation, however long a step is."""
        while not over.wait(_REPORT_SECONDS):
            with self._storage.reading() as connection:
                if jobs.find(connection, self._id).state not in jobs.ACTIVE:
                    assert self._runner.stop is not None
                    self._runner.stop[0] = 1

    def _change(self, connection: Any, **fields: Any) -> None:
        if not jobs.change(connection, self._id, self._owner, **fields):
            raise StoppedError

    def _train(self) -> None:
        storage = self._storage
        with storage.writing() as connection:
            job, files = jobs.find(connection, self._id), jobs.files_of(connection, self._id)
            if not jobs.change(
                connection, self._id, state="running", owner=self._owner, attempts=job.attempts + 1
            ):
                return
        if job.attempts >= _MOST_ATTEMPTS:
            raise InternalError(
                "the job's process keeps dying", "give it more memory, or a smaller batch"
            )
        request = TrainRequest.model_validate(job.request)
        loaded = self._models.load(job.model, job.base or request.version)
        base = loaded.version.as_of(job.default_moves)
        with storage.writing() as connection:
            self._change(connection, base=base.number, default_moves=base.default_moves)
        saved = files.pop("checkpoint", None)
        training = runs.begin(storage, loaded.model, request, files, self._runner)
        if saved:
            arrays = storage.read(saved.blob)
            training.restore(job.checkpoint, [arrays[str(n)] for n in range(len(arrays))])
        self._epochs_told = len(training.progress.history)
        self._run_to_end(training)
        result = training.result()
        with self._models.drafting(result.model) as draft, storage.writing() as connection:
            self._report(connection, training)
            reply = runs.commit(connection, draft, base, request, result)
            del reply["history"]
            draft.removed += jobs.end(connection, self._id, "succeeded", reply, self._owner)
        metrics.count_run(self._board, result.steps)

    def _run_to_end(self, training: Training) -> None:
        report_at, checkpoint_at = 0.0, time.monotonic() + _CHECKPOINT_SECONDS
        for _ in training.chunks():
            now, leaving = time.monotonic(), self._leaving.is_set()
            if now >= checkpoint_at or leaving:
                self._checkpoint(training)
                took = time.monotonic() - now
                checkpoint_at = now + max(_CHECKPOINT_SECONDS, took / _CHECKPOINT_SHARE)
            elif now >= report_at:
                with self._storage.writing() as connection:
                    self._report(connection, training)
                report_at = now + _REPORT_SECONDS
            if leaving:
                raise StoppedError

    def _report(self, connection: Any, training: Training, **fields: Any) -> None:
        progress = training.progress
        self._change(connection, steps=progress.steps, **fields)
        records = spelled(progress.history[self._epochs_told :])
        jobs.set_history(connection, self._id, self._epochs_told, records)
        self._epochs_told = len(progress.history)

    def _checkpoint(self, training: Training) -> None:
        progress, arrays = training.checkpoint()
        numbered = {str(n): x for n, x in enumerate(arrays)}
        with self._storage.adding(numbered) as blob, self._storage.writing() as connection:
            self._report(connection, training, checkpoint=progress, attempts=0)
            replaced = jobs.set_file(connection, self._id, "checkpoint", Dataset(blob, None))
        self._storage.release(replaced)


def main() -> None:
    settings, heartbeat, board = join_supervisor()
    os.nice(19)  # Serving comes first.
    leaving = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: leaving.set())
    heartbeat.keep_beating(CoreShare(settings, board).update)
    storage, last_seen = Storage(settings.data_dir), time.monotonic()
    while not leaving.is_set() and time.monotonic() - last_seen < _IDLE_SECONDS:
        with storage.reading() as connection:
            waiting = jobs.next_in_line(connection)
        for job_id, model_id in waiting:
            with storage.database.try_lock(model_id) as held:
                if held and not leaving.is_set():
                    _Job(settings, board, storage, job_id, leaving).run()
            last_seen = time.monotonic()
        time.sleep(0.02)
