"""Runs a model, with gradients and Jacobians if asked, on any number of rows."""

import functools
import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gradwire.dtypes import Array
from gradwire.errors import ArgumentError, DerivativeError, GradwireError, brief, suggest
from gradwire.graph import Graph, Spec, Tensor, constant, tracing, variable
from gradwire.limits import Limits
from gradwire.models.definition import Definition, is_free
from gradwire.models.itinerary import Itinerary
from gradwire.models.model import Model
from gradwire.models.stacking import Stacker
from gradwire.planning.cost import estimate
from gradwire.planning.simplify import simplify
from gradwire.planning.weights import fingerprints
from gradwire.programs.computation import NamedSpecs, Traced, named, specs_of, weighted
from gradwire.programs.runner import Runner, Traceable
from gradwire.transforms.derivatives import pull_back
from gradwire.transforms.functions import check_differentiable
from gradwire.transforms.jacobians import row_jacobians
from gradwire.transforms.rows import OTHER_TRIAL_ROWS, TRIAL_ROWS, is_row_wise, with_rows

LIBRARY_RUNNER = Runner(Limits())
# Rows run in blocks whose sizes are powers of two, so a few plans serve every batch size.
_LARGEST_BLOCK = 256
_LONGEST_BLOCK_SECONDS = 0.02
_CALL_SECONDS = 4e-6
_MOST_ITINERARIES = 32
_UNKNOWN: Any = None, None, None
_WEIGHT_BYTES_PER_SECOND = 5e10
# Stacking calls pays where the weights outgrow the cache, and take longer than each call's rows.
_WORTH_STACKING_SECONDS, _MOST_STACKED_ROWS = 16e-6, 128


class Question(NamedTuple):
    program: str | None = None  # Further lines, over the model's names.
    outputs: tuple[str, ...] | None = None
    wrt: tuple[str, ...] = ()
    jacobian: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Prediction:
    """The graph's inputs are `inputs`, `cotangents` and the weights."""

    definition: Definition
    question: Question
    inputs: NamedSpecs
    cotangents: NamedSpecs | None
    is_reply: bool = True
    pinned: tuple[tuple[str, bytes], ...] = ()  # The values of the inputs that decide a shape.

    @property
    def rows(self) -> int | None:
        """The number of rows, where the inputs that have rows agree on it."""
        counts = {x.shape[0] for name, x in self.inputs if self.definition.inputs[name].has_rows}
        return counts.pop() if len(counts) == 1 else None

    def at_rows(self, rows: int) -> "_Prediction":
        def resized(x: Spec) -> Spec:
            return Spec((rows, *x.shape[1:]), x.dtype)

        declared, before = self.definition.inputs, (self.rows,)
        inputs = tuple(
            (name, resized(x) if declared[name].has_rows else x) for name, x in self.inputs
        )
        cotangents = self.cotangents and tuple(
            (name, resized(x) if x.shape[:1] == before else x) for name, x in self.cotangents
        )
        return _Prediction(self.definition, self.question, inputs, cotangents, self.is_reply)

    def _read(self, limits: Limits) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        specs = {**dict(self.inputs), **self.definition.weights}
        tensors = {name: variable(spec) for name, spec in specs.items()}
        known = {
            name: constant(np.frombuffer(data, specs[name].dtype).reshape(specs[name].shape))
            for name, data in self.pinned
        }
        program = self.definition.read(tensors | known, limits)
        names = list(self.definition.outputs)
        if self.question.program is not None:
            program.read(self.question.program)
            names = program.last_names
        asked = names if self.question.outputs is None else self.question.outputs
        return tensors, {name: program.tensor(name) for name in asked}

    def trace(self, limits: Limits) -> Traced:
        tensors, outputs = self._read(limits)
        given = {name: variable(spec) for name, spec in self.cotangents or ()}
        pairs = weighted(outputs, None if self.cotangents is None else given)
        wrt = _pick(self.question.wrt, tensors, "wrt")
        if wrt and self.cotangents is None:
            self._check_narrow(outputs)
        results = [*outputs.values(), *pull_back(pairs, list(wrt.values()))]
        inputs = {name: tensors[name] for name, _ in self.inputs}
        if self.question.jacobian:
            self._check_rows_are_apart(limits)
            by = _pick(self.question.jacobian, inputs, "jacobian")
            results += [
                row_jacobians(check_differentiable(y, f"the output {brief(name)}"), x)
                for name, y in outputs.items()
                for x in by.values()
            ]
        weights = [tensors[name] for name in self.definition.weights]
        graph = Graph([*inputs.values(), *given.values(), *weights], results)
        return Traced(graph, tuple(outputs), tuple(wrt), fixed=len(weights), is_reply=self.is_reply)

    def _check_narrow(self, outputs: Mapping[str, Tensor]) -> None:
        rows = self.rows or next((x.shape[0] for _, x in self.inputs if x.shape), 1)
        for name, y in outputs.items():
            if y.dtype.kind in "fc" and y.size > 1 and not y.size == y.shape[0] == rows:
                raise DerivativeError(
                    f"the output {brief(name)} has more than one number a row, and the gradient "
                    "of their sum would pass for an answer",
                    'give "cotangents", ask for "jacobian", or pick one number in "program"',
                )

    def _check_rows_are_apart(self, limits: Limits) -> None:
        forward = replace(
            self, question=self.question._replace(wrt=(), jacobian=()), cotangents=None
        )
        declared = self.definition.inputs
        if self.rows is not None and all(
            declared[name].has_rows for name in self.question.jacobian if name in declared
        ):
            if _prove(forward.at_rows(TRIAL_ROWS), limits):
                return
            forward.trace(limits)  # A fault in the program is the better message.
        elif all(
            x.shape[:1] == (1,)
            for x in [
                *(x for _, x in self.inputs),
                *(y.spec for y in forward._read(limits)[1].values()),
            ]
        ):
            return
        raise DerivativeError(
            "Jacobians are given row by row, and here the outputs' rows do not "
            "each come from the same row of the inputs",
            'ask for outputs with a row for each input row, or use "wrt" with "cotangents"',
        )


def _pick(names: Sequence[str], tensors: Mapping[str, Tensor], field: str) -> dict[str, Tensor]:
    for name in names:
        if name not in tensors:
            raise ArgumentError(f"{field} cannot name {brief(name)}", suggest(name, tensors))
    return {
        name: check_differentiable(tensors[name], f"{brief(name)} in {field}") for name in names
    }


@dataclass(frozen=True, eq=False)
class _RowWise:
    """A trial graph that has been proven to treat each row on its own."""

    traced: Traced
    row_seconds: float
    call_seconds: float
    row_bytes: int

    @functools.cached_property
    def largest_block(self) -> int:
        fitting = int(_LONGEST_BLOCK_SECONDS / max(self.row_seconds, 1e-12))
        return 1 << min(max(fitting, 1), _LARGEST_BLOCK).bit_length() - 1

    def blocks(self, rows: int) -> list[int]:
        """Cover the rows. The last block is padded where that is cheaper than more calls."""
        sizes = [self.largest_block] * (rows // self.largest_block)
        rows %= self.largest_block
        while rows:
            above = 1 << (rows - 1).bit_length()
            pads = (above - rows) * self.row_seconds <= (rows.bit_count() - 1) * self.call_seconds
            sizes.append(above if pads else above // 2)
            rows -= min(sizes[-1], rows)
        return sizes


class _Block(NamedTuple):
    trial: _Prediction
    rows: int

    def trace(self, limits: Limits) -> Traced:
        traced = self.trial.trace(limits)
        return replace(traced, graph=with_rows(traced.graph, self.rows))


def _prove(trial: _Prediction, limits: Limits) -> _RowWise | None:
    try:
        with tracing(limits):
            traced = trial.trace(limits)
            if not is_row_wise(traced.graph.outputs):
                return None
            graph = simplify(with_rows(traced.graph, OTHER_TRIAL_ROWS))
        with tracing(limits):
            other = simplify(trial.at_rows(OTHER_TRIAL_ROWS).trace(limits).graph)
    except GradwireError:  # It comes again at the real size, if it is the caller's.
        return None
    # The count of rows must not have got into the graph as a number.
    if fingerprints(graph.outputs, graph.inputs) != fingerprints(other.outputs, other.inputs):
        return None
    cost = estimate(graph).per(OTHER_TRIAL_ROWS)
    weight_bytes = sum(x.nbytes for x in graph.inputs[len(graph.inputs) - traced.fixed :])
    call_seconds = _CALL_SECONDS + weight_bytes / _WEIGHT_BYTES_PER_SECOND
    return _RowWise(traced, cost.native_seconds, call_seconds, cost.output_bytes)


def _in_blocks(trial: _Prediction, proof: _RowWise, rows: int, runner: Runner) -> Itinerary:
    sizes, limits, traced = proof.blocks(rows), runner.limits, proof.traced
    if sizes == [rows]:
        return Itinerary(
            traced.outputs, traced.gradients, [(runner.entry(_Block(trial, rows)), None)]
        )
    setting = "max_reply_bytes" if trial.is_reply else "max_memory_bytes"
    limits.check(setting, "the results' bytes are", rows * proof.row_bytes, "split the batch")
    runner.expect(rows * proof.row_seconds, rows * proof.row_bytes)
    entries = {size: runner.entry(_Block(trial, size)) for size in set(sizes)}
    flops = sum(entries[size].plan.cost.flops for size in sizes)
    limits.check(
        "max_flops", "the prediction's flops are", flops if trial.is_reply else 0, "split the batch"
    )
    # Padding repeats the last row, which can bring no fault that the real rows do not.
    steps = [
        (entries[b - a], slice(a, b) if b <= rows else np.arange(a, b).clip(max=rows - 1))
        for a, b in itertools.pairwise(itertools.accumulate(sizes, initial=0))
    ]
    has_rows = [x.shape[:1] == (TRIAL_ROWS,) for x in traced.graph.inputs]
    seconds = sum(entries[size].plan.seconds for size in sizes)
    exact = _Block(trial, rows) if rows < proof.largest_block else None
    return Itinerary(
        traced.outputs,
        traced.gradients,
        steps,
        has_rows,
        rows,
        seconds,
        rows * proof.row_bytes,
        exact,
    )


def _asked(
    definition: Definition,
    inputs: Mapping[str, Array],
    question: Question,
    cotangents: Mapping[str, Array] | None,
    is_reply: bool,
) -> tuple[_Prediction, list[Array]]:
    definition.check_inputs({name: x.shape for name, x in inputs.items()})
    conformed = {name: definition.conformed(name, x) for name, x in inputs.items()}
    inputs = {name: conformed[name] for name in definition.inputs}
    given = None if cotangents is None else specs_of(cotangents)
    pinned = tuple((name, inputs[name].tobytes()) for name in definition.sizing_inputs)
    key = _Prediction(definition, question, specs_of(inputs), given, is_reply, pinned)
    return key, [*inputs.values(), *(cotangents or {}).values()]


def _trial(key: _Prediction, runner: Runner) -> tuple[_Prediction, _RowWise | None]:
    if not key.rows or key.pinned:
        return key, None
    trial = key.at_rows(TRIAL_ROWS)
    return trial, runner.remembered(trial, lambda: _prove(trial, runner.limits))


def treats_rows_apart(
    model: Model, inputs: Mapping[str, Array], question: Question, runner: Runner
) -> bool:
    return _trial(_asked(model.definition, inputs, question, None, False)[0], runner)[1] is not None


def _planned(
    model: Model,
    inputs: Mapping[str, Array],
    question: Question,
    cotangents: Mapping[str, Array] | None,
    runner: Runner,
    is_reply: bool,
    call: Hashable,
) -> tuple[Itinerary, list[Array]]:
    """A call whose plans are compiled is noted: checking it takes longer than a small model."""
    key, arrays = _asked(model.definition, inputs, question, cotangents, is_reply)
    trial, proof = _trial(key, runner)
    if proof and key.rows:
        itinerary = _in_blocks(trial, proof, key.rows, runner)
    else:
        entry = runner.entry(key)
        itinerary = Itinerary(entry.outputs, entry.gradients, [(entry, None)])
    declared = model.definition.inputs
    is_plain = not key.pinned and all(x.dtype == declared[name].dtype for name, x in inputs.items())
    if is_plain and itinerary.is_compiled:
        if len(model.itineraries) >= _MOST_ITINERARIES:
            model.itineraries.clear()
        order = [*map(list(inputs).index, declared), *range(len(inputs), len(arrays))]
        model.itineraries[call] = (
            runner.limits,
            itinerary,
            None if order == sorted(order) else order,
        )
    return itinerary, arrays


def predict(
    model: Model,
    inputs: Mapping[str, Array],
    question: Question = Question(),  # noqa: B008  (it is immutable)
    cotangents: Mapping[str, Array] | None = None,
    runner: Runner = LIBRARY_RUNNER,
    is_reply: bool = True,
) -> dict[str, Any]:
    """Give `outputs` and `gradients` by name, and if asked `jacobians` by output, then input."""
    arrays = [*inputs.values(), *cotangents.values()] if cotangents else [*inputs.values()]
    weighted_names = None if cotangents is None else tuple(cotangents)
    call = (question, is_reply, weighted_names, *inputs, *[(x.shape, x.dtype) for x in arrays])
    limits, itinerary, order = model.itineraries.get(call, _UNKNOWN)
    if limits is runner.limits:
        arrays = arrays if order is None else [arrays[at] for at in order]
    else:
        itinerary, arrays = _planned(model, inputs, question, cotangents, runner, is_reply, call)
    results = itinerary.run(arrays, model.weights, runner)
    reply = named(itinerary.outputs, itinerary.gradients, results)
    if question.jacobian:
        rest = iter(results[len(itinerary.outputs) + len(itinerary.gradients) :])
        by = dict.fromkeys(question.jacobian)
        reply["jacobians"] = {y: {x: next(rest) for x in by} for y in itinerary.outputs}
    return reply


def stacker(
    model: Model,
    inputs: Mapping[str, Array],
    question: Question,
    cotangents: Mapping[str, Array] | None,
    runner: Runner,
) -> Stacker | None:
    """Give what runs calls like this one together, if that is both right and quicker."""
    key = _asked(model.definition, inputs, question, cotangents, True)[0]
    trial, proof = _trial(key, runner)
    if not (proof and key.rows and proof.call_seconds > _WORTH_STACKING_SECONDS):
        return None
    if key.rows * proof.row_seconds > 4 * proof.call_seconds:  # Rows cost less than is reckoned.
        return None
    most_calls = min(proof.largest_block, _MOST_STACKED_ROWS) // key.rows
    given = (*trial.inputs, *(trial.cotangents or ()))
    if most_calls < 2 or any(x.shape[:1] != (TRIAL_ROWS,) or 0 in x.shape for _, x in given):
        return None
    return Stacker(functools.partial(_in_blocks, trial, proof), model.weights, key.rows, most_calls)


def warm(model: Model, runner: Runner = LIBRARY_RUNNER) -> None:
    """Compile the plain prediction for every block size, and pack the weights for it."""
    definition = model.definition
    inner = (size for x in definition.inputs.values() for size in x.shape[1:])
    if definition.sizing_inputs or any(map(is_free, inner)):
        return  # Its other sizes are not known until a request comes.
    specs = tuple(
        (name, Spec(tuple(1 if is_free(n) else int(n) for n in shape), dtype))
        for name, (shape, dtype) in definition.inputs.items()
    )
    key = _Prediction(definition, Question(), specs, None)
    trial, proof = _trial(key, runner)
    keys: list[Traceable] = [] if key.rows else [key]
    if proof:
        keys += [_Block(trial, 1 << n) for n in range(proof.largest_block.bit_length())]
    for one in keys:
        runner.entry(one, compiled=True).plan.prepare(model.weights)
