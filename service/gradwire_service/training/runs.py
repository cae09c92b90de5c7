"""The steps that a run at once and a background job share."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

from sqlalchemy import Connection

from gradwire.dtypes import Array
from gradwire.models import Model
from gradwire.programs.runner import Runner
from gradwire.training import Result, Training
from gradwire.training.objective import count_rows
from gradwire.training.run import split_rows
from gradwire_service.store import datasets, versions
from gradwire_service.store.datasets import Dataset
from gradwire_service.store.models import Draft
from gradwire_service.store.storage import Storage
from gradwire_service.store.versions import Version
from gradwire_service.tables import network
from gradwire_service.tables.columns import Table
from gradwire_service.tables.encoding import encoding_of
from gradwire_service.training.requests import TrainRequest
from gradwire_service.wire.encode import spelled


@contextlib.contextmanager
def turn(storage: Storage, model_id: str, runner: Runner) -> Iterator[None]:
    """Wait until no other call or job is training the model."""
    pause = 0.0005
    while True:
        with storage.database.try_lock(model_id) as held:
            if held:
                yield
                return
        runner.check_stop()
        time.sleep(pause := min(pause * 1.2, 0.02))


def opened(
    storage: Storage, source: Dataset | Mapping[str, Array], model: Model
) -> Mapping[str, Array]:
    """Give the tensors as `model` takes them. A stored dataset is mapped from its file."""
    if not isinstance(source, Dataset):
        return source
    found = datasets.read(storage, source)
    if not isinstance(found, Table):
        return found
    if model.definition.table is not None:
        return encoding_of(model.definition).encode(found)
    return {name: x.values for name, x in found.columns.items() if x.type != "text"}


def begin(
    storage: Storage,
    model: Model,
    request: TrainRequest,
    sources: Mapping[str, Dataset | Mapping[str, Array]],
    runner: Runner,
) -> Training:
    """`sources` has the data, and the validation data if that is not a fraction."""
    data = {role: opened(storage, source, model) for role, source in sources.items()}
    fraction = request.validation if isinstance(request.validation, float) else None
    table = model.definition.table
    if table and fraction and table["dataset"] == request.dataset and network.is_untrained(model):
        # Its scaling came from every row, and some of those are now to be held out.
        rows, _ = split_rows(count_rows(data["data"]), fraction, request.seed)
        assert rows is not None
        model = network.fitted(model, data["data"], rows)
    return Training(
        model, data["data"], request.options(), data.get("validation", fraction), runner
    )


def commit(
    connection: Connection, draft: Draft, base: Version, request: TrainRequest, result: Result
) -> dict[str, Any]:
    """Add the run's version, and give the reply. It is promoted if `default` has not moved."""
    restores = request.early_stopping and request.early_stopping.restore_best
    kept = result.history[result.best_epoch - 1 if restores and result.best_epoch else -1]
    version = draft.add(
        connection,
        base.name,
        base,
        origin="trained",
        training=spelled({"steps": result.steps, "dataset": request.dataset, **kept}),
        prunable=request.keep_versions is not None,
    )
    promoted = request.promote and version.default_moves == base.default_moves
    if promoted:
        versions.point(connection, version, versions.DEFAULT)
    if request.keep_versions:
        draft.pruned = versions.prune(connection, version, request.keep_versions)
    reply = {
        "version": version.number,
        "promoted": promoted,
        "steps": result.steps,
        "loss": result.loss,
    }
    stopping = {"best_epoch": result.best_epoch} if result.best_epoch else {}
    whole: dict[str, Any] = spelled({**reply, **stopping, "history": result.history})
    return whole
