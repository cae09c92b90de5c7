"""Forward, backward and update, as one graph."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from gradwire.dtypes import FLOAT32, FLOAT64, DType, promote_types, real_dtype
from gradwire.graph import Graph, Spec, Tensor, variable
from gradwire.limits import Limits
from gradwire.ops.arithmetic import minimum
from gradwire.ops.reductions import sum
from gradwire.ops.transcendental import sqrt
from gradwire.primitives.elementwise import COMPLEX, IMAG, REAL, cast
from gradwire.primitives.movement import full_like
from gradwire.programs.computation import Traced
from gradwire.training.objective import Objective, as_scores
from gradwire.training.optimizers import Rule, count_numbers, position_of
from gradwire.transforms.derivatives import pull_back


def slot_dtype(dtype: DType) -> DType:
    """float16 cannot hold a squared gradient, or eps."""
    return promote_types(dtype, FLOAT32)


def _parts(x: Tensor) -> Sequence[Tensor]:
    """A complex parameter is updated as two real ones, as in PyTorch."""
    x = cast(x, slot_dtype(x.dtype))
    return (REAL(x), IMAG(x)) if x.dtype.kind == "c" else (x,)


def _number(numbers: Tensor, group: int, name: str) -> Tensor:
    return numbers[position_of(name, group)]


@dataclass(frozen=True)
class Step:
    """Inputs: each trained parameter and its slots, the step's numbers, the batch, other weights.

    Outputs: the same parameters and slots, then the loss and the metrics before the update.
    """

    objective: Objective
    rows: int
    rule: Rule
    trained: tuple[tuple[str, int], ...]  # With its group: those that have had as many steps.
    clips: bool

    def trace(self, limits: Limits) -> Traced:
        tensors, _, scores, _ = self.objective.read(self.rows, limits)
        groups = dict(self.trained)
        numbers = variable(Spec((count_numbers(max(groups.values()) + 1),), FLOAT64))
        gradients = pull_back(
            [(scores[0], full_like(scores[0], 1))], [tensors[name] for name in groups]
        )
        if self.clips:
            squares = (cast(sum(part * part), FLOAT64) for g in gradients for part in _parts(g))
            norm = sqrt(functools.reduce(operator.add, squares))
            scale = minimum(numbers[position_of("clip_norm", 0)] / (norm + 1e-6), 1)
            gradients = [g * cast(scale, real_dtype(slot_dtype(g.dtype))) for g in gradients]
        before, after = list[Tensor](), list[Tensor]()
        for (name, group), g in zip(self.trained, gradients, strict=True):
            p = tensors[name]
            state = [p, *(variable(Spec(p.shape, slot_dtype(p.dtype))) for _ in self.rule.slots)]

            number = functools.partial(
                _number, cast(numbers, real_dtype(slot_dtype(p.dtype))), group
            )
            halves = [
                self.rule.update(part, slope, slots, number)
                for slope, part, *slots in zip(*map(_parts, (g, *state)), strict=True)
            ]
            new = halves[0] if len(halves) == 1 else map(COMPLEX, *halves)
            before += state
            after += [cast(y, x.dtype) for x, y in zip(state, new, strict=True)]
        batch = [tensors[name] for name, _ in self.objective.data]
        others = [tensors[name] for name in self.objective.definition.weights if name not in groups]
        graph = Graph([*before, numbers, *batch, *others], [*after, *as_scores(scores)])
        return Traced(graph, (), (), fixed=len(others), carried=len(before), is_reply=False)
