"""The training loop. It can be left between chunks of steps, and taken up again."""

import fnmatch
import itertools
import math
import operator
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from gradwire.dtypes import Array
from gradwire.errors import ArgumentError, DivergedError, brief, suggest
from gradwire.graph import Spec
from gradwire.lowering.schedule import ALIGNMENT, aligned
from gradwire.models.model import Model, OptimizerState
from gradwire.models.prediction import LIBRARY_RUNNER
from gradwire.planning.weights import Weights
from gradwire.programs.runner import Runner
from gradwire.training.evaluation import score
from gradwire.training.objective import Data, Objective, count_rows
from gradwire.training.optimizers import Rule, step_numbers
from gradwire.training.options import Optimizer, Options
from gradwire.training.step import Step, slot_dtype

# Steps run natively in chunks: long enough to hide Python, small enough to stay in cache.
_TABLE_STEPS = 4096
_CHUNK_BYTES = 2 << 20
_CHUNK_SECONDS = 0.1


class Result(NamedTuple):
    model: Model
    steps: int
    loss: float
    history: list[dict[str, Any]]
    best_epoch: int | None  # With early stopping.


@dataclass
class Progress:
    """With the arrays, this is all that a checkpoint needs."""

    steps: int = 0
    totals: list[float] = field(default_factory=list)  # This epoch's scores, times their rows.
    history: list[dict[str, Any]] = field(default_factory=list)
    best_epoch: int | None = None
    best_value: float = math.inf
    is_finished: bool = False


class Training:
    """`validation` is other data, or a fraction of the rows to hold out."""

    def __init__(
        self,
        model: Model,
        data: Data,
        options: Options,
        validation: Data | float | None = None,
        runner: Runner = LIBRARY_RUNNER,
    ) -> None:
        self._model, self._data, self._options, self._runner = model, data, options, runner
        self._validation = validation
        self._rows, self._held_out = split_rows(count_rows(data), validation, options.seed)
        self._count = count_rows(data) if self._rows is None else len(self._rows)
        self._batch_size = min(options.batch_size or self._count, self._count)
        self._epoch_steps = -(-self._count // self._batch_size)
        self.total_steps = self._epoch_steps * options.epochs
        self.progress = Progress()
        self._table, self._table_start = np.empty(0), 0

        objective = Objective.of(model.definition, data, options.loss, options.metrics)
        if objective.loss is None:
            raise ArgumentError("the model has no loss of its own", 'give a "loss"')
        self._objective, reached, _ = objective.survey(self._batch_size, runner)
        if isinstance(validation, Mapping):
            self._validating().survey(count_rows(validation), runner)
        stopping, watchable = options.early_stopping, ["loss", *dict(objective.metrics)]
        if stopping and stopping.monitor not in watchable:
            raise ArgumentError(
                f"early_stopping cannot watch {brief(stopping.monitor)}",
                suggest(stopping.monitor, watchable),
            )
        self._set_up_optimizer(_trained_names(model, reached, options))

    def _set_up_optimizer(self, names: list[str]) -> None:
        model, earlier = self._model, self._model.optimizer
        self._optimizer = self._options.optimizer or Optimizer(
            **(earlier.options if earlier else {})
        )
        if earlier is None or earlier.options["type"] != self._optimizer.type:
            earlier = OptimizerState({}, {}, {})
        self._earlier, self._rule = earlier, Rule.of(self._optimizer)
        self._group_steps = sorted({earlier.steps.get(name, 0) for name in names})
        self._trained = tuple(
            (name, self._group_steps.index(earlier.steps.get(name, 0))) for name in names
        )
        self._best: list[Array] = []
        self._state = _zeros(
            [
                Spec(shape, slot_dtype(dtype) if slot else dtype)
                for shape, dtype in map(model.definition.parameters.__getitem__, names)
                for slot in ("", *self._rule.slots)
            ]
        )
        sources = (model.tensors, *(earlier.slots.get(slot, {}) for slot in self._rule.slots))
        for x, (name, source) in zip(self._state, itertools.product(names, sources), strict=True):
            if name in source:
                x[...] = source[name]
        self._state = list(map(self._runner.backend.placed, self._state))
        self._frozen = Weights(
            [model.tensors[name] for name in model.definition.weights if name not in names]
        )

    def _validating(self) -> Objective:
        assert isinstance(self._validation, Mapping)
        return Objective.of(
            self._model.definition, self._validation, self._options.loss, self._options.metrics
        )

    def _fetched(self) -> list[Array]:
        """Between steps, the state stays in the backend's memory."""
        return list(map(self._runner.backend.fetched, self._state))

    def checkpoint(self) -> tuple[dict[str, Any], list[Array]]:
        return asdict(self.progress), [*self._fetched(), *self._best]

    def restore(self, progress: Mapping[str, Any], arrays: list[Array]) -> None:
        self.progress, self._best = Progress(**progress), arrays[len(self._state) :]
        for x, saved in zip(state := self._fetched(), arrays, strict=False):
            x[...] = saved
        self._state = list(map(self._runner.backend.placed, state))

    def chunks(self) -> Iterator[Progress]:
        """Train to the end, pausing after each chunk of steps."""
        progress, whole = self.progress, self._count // self._batch_size
        while not progress.is_finished:
            order, first = self._order(), len(progress.history) * self._epoch_steps
            yield from self._steps(order, self._batch_size, first + whole)
            yield from self._steps(order, self._count % self._batch_size, first + self._epoch_steps)
            self._end_epoch()
            yield progress

    def _order(self) -> Array | None:
        """Each epoch has its own seed, so that a run taken up again sees the same batches."""
        if not self._options.shuffle or self._epoch_steps == 1:
            return self._rows
        rng = np.random.default_rng([self._options.seed, 1, len(self.progress.history)])
        return rng.permutation(self._count if self._rows is None else self._rows)

    def _numbers(self, most: int) -> Array:
        """Give the optimiser's numbers for up to `most` of the next steps."""
        first, offset = self.progress.steps, self.progress.steps - self._table_start
        if offset >= len(self._table):
            steps = np.arange(first, min(first + _TABLE_STEPS, self.total_steps))
            factors = self._options.schedule.factors(steps, self.total_steps)
            taken = steps[:, None] + 1.0 + self._group_steps
            self._table = step_numbers(self._optimizer, factors, taken, self._options.clip_norm)
            self._table_start, offset = first, 0
        return self._table[offset : offset + most]

    def _steps(self, order: Array | None, rows: int, end: int) -> Iterator[Progress]:
        """Take steps of `rows` rows, until the run has taken `end` steps in all."""
        progress, objective, stop = self.progress, self._objective, self._runner.stop
        if progress.steps >= end:
            return
        key = Step(objective, rows, self._rule, self._trained, self._options.clip_norm is not None)
        plan = self._runner.entry(key, compiled=True).plan
        batch_bytes = sum(math.prod(x.shape) * x.dtype.itemsize for _, x in objective.data) * rows
        most = max(min(_CHUNK_BYTES // max(batch_bytes, 1), int(_CHUNK_SECONDS / plan.seconds)), 1)
        while progress.steps < end:
            numbers = self._numbers(min(most, end - progress.steps))
            self._runner.check_stop()
            start, count = progress.steps % self._epoch_steps * self._batch_size, len(numbers)
            picks = slice(start, start + count * rows)
            batch = objective.batch(self._data, picks if order is None else order[picks])
            stacks = [numbers, *(x.reshape(count, rows, *x.shape[1:]) for x in batch)]
            scores = [y.tolist() for y in plan.repeat(self._state, stacks, stop, self._frozen)]
            sums = [sum(some) * rows for some in scores]
            for at, loss in enumerate(
                () if math.isfinite(sums[0]) else scores[0], progress.steps + 1
            ):
                if not math.isfinite(loss):
                    raise DivergedError(at, f"the loss is {loss}")
            progress.steps += count
            progress.totals = list(map(operator.add, sums, progress.totals or [0] * len(sums)))
            yield progress

    def _end_epoch(self) -> None:
        progress, stopping = self.progress, self._options.early_stopping
        watched = self._objective.labelled([total / self._count for total in progress.totals])
        record = {"epoch": len(progress.history) + 1, **watched}
        if self._validation is not None:
            self._check_finite(state := self._fetched())
            model = self._model_from(state, progress.steps)
            if isinstance(self._validation, Mapping):
                watched = score(model, self._validating(), self._validation, None, self._runner)
            else:
                watched = score(model, self._objective, self._data, self._held_out, self._runner)
            record |= {f"validation_{name}": value for name, value in watched.items()}
        progress.history.append(record)
        progress.totals, epoch = [], len(progress.history)
        progress.is_finished = epoch == self._options.epochs
        if stopping:
            value = (
                watched["loss"]
                if stopping.monitor == "loss"
                else watched["metrics"][stopping.monitor]
            )
            value = value if stopping.mode == "min" else -value
            if value < progress.best_value - stopping.min_delta:
                progress.best_value, progress.best_epoch = value, epoch
                self._best = [x.copy() for x in self._fetched()] if stopping.restore_best else []
            elif epoch - (progress.best_epoch or 0) >= stopping.patience:
                progress.is_finished = True

    def _check_finite(self, state: list[Array]) -> None:
        width = 1 + len(self._rule.slots)
        for position, x in enumerate(state):
            name = self._trained[position // width][0]
            # A parameter may hold infinities of its own, as a mask does.
            if not np.isfinite(x).all() and (
                position % width or (np.isfinite(self._model.tensors[name]) & ~np.isfinite(x)).any()
            ):
                raise DivergedError(
                    self.progress.steps, f"the update of {brief(name)} is not finite"
                )

    def _model_from(self, state: list[Array], steps: int) -> Model:
        earlier, arrays = self._earlier, iter(state)
        tensors, counts = dict(self._model.tensors), dict(earlier.steps)
        slots = {
            slot: dict(earlier.slots.get(slot, {})) for slot in (*earlier.slots, *self._rule.slots)
        }
        for name, _ in self._trained:
            tensors[name], counts[name] = next(arrays), counts.get(name, 0) + steps
            for slot in self._rule.slots:
                slots[slot][name] = next(arrays)
        options = {"type": self._optimizer.type, **self._optimizer.options}
        return replace(
            self._model, tensors=tensors, optimizer=OptimizerState(options, counts, slots)
        )

    def result(self) -> Result:
        progress = self.progress
        state, epochs = (
            (self._best, progress.best_epoch or 0)
            if self._best
            else (self._fetched(), len(progress.history))
        )
        self._check_finite(state)
        model = self._model_from(state, epochs * self._epoch_steps)
        return Result(
            model,
            progress.steps,
            progress.history[-1]["loss"],
            progress.history,
            progress.best_epoch,
        )

    def finish(self) -> Result:
        for _ in self.chunks():
            pass
        return self.result()


def _zeros(specs: list[Spec]) -> list[Array]:
    """Make aligned arrays, in one allocation."""
    sizes = (aligned(math.prod(shape) * dtype.itemsize) for shape, dtype in specs)
    *starts, total = itertools.accumulate(sizes, initial=0)
    space = np.zeros(total + ALIGNMENT, np.uint8)
    shift = -space.ctypes.data % ALIGNMENT
    return [np.ndarray(*spec, space, shift + at) for spec, at in zip(specs, starts, strict=True)]


def split_rows(
    count: int, validation: Data | float | None, seed: int
) -> tuple[Array | None, Array | None]:
    """Give the rows to train on and those to hold out; None stands for all and for none."""
    if validation is None or isinstance(validation, Mapping):
        return None, None
    held = round(count * validation)
    if not 0 < held < count:
        raise ArgumentError(
            f"a validation fraction of {validation} holds out {held} of {count} rows",
            "leave at least one row on each side",
        )
    order = np.random.default_rng([seed, 0]).permutation(count)
    return np.sort(order[held:]), np.sort(order[:held])


def _trained_names(model: Model, reached: tuple[str, ...], options: Options) -> list[str]:
    """As in PyTorch, a parameter with no gradient is left alone, weight decay and all."""
    names, chosen = list(model.definition.parameters), set[str]()
    for pattern in ["*"] if options.trainable is None else options.trainable:
        matches = {name for name in names if name == pattern or fnmatch.fnmatchcase(name, pattern)}
        if not matches and options.trainable is not None:
            raise ArgumentError(
                f"trainable has {brief(pattern)}, which matches no parameter",
                suggest(pattern, names),
            )
        chosen |= matches
    trained = [
        name for name in reached if name in chosen and model.tensors[name].dtype.kind in "fc"
    ]
    if not trained:
        raise ArgumentError(
            "the loss depends on no trainable parameter", "use the model's outputs in it"
        )
    return trained


def train(
    model: Model, data: Data, validation: Data | float | None = None, **options: Any
) -> Result:
    """Give a newly trained model; `model` is left as it is. See Options for the keywords."""
    return Training(model, data, Options(**options), validation).finish()
