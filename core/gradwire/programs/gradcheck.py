"""Compares a program's Jacobians with central differences, as one more graph."""

from dataclasses import dataclass

from gradwire.dtypes import BOOL, FLOAT64, widest
from gradwire.errors import ArgumentError
from gradwire.graph import Graph, Tensor, variable
from gradwire.limits import Limits
from gradwire.ops import reductions
from gradwire.ops.arithmetic import maximum
from gradwire.ops.complex_numbers import imag, real
from gradwire.primitives.elementwise import cast
from gradwire.primitives.movement import full, reshape, swap_last_axes
from gradwire.programs.computation import Computation, Traced, weighted
from gradwire.transforms.batching import batch
from gradwire.transforms.jacobians import by_rows, unit_directions


@dataclass(frozen=True)
class GradientCheck:
    computation: Computation
    step: float
    atol: float
    rtol: float

    def trace(self, limits: Limits) -> Traced:
        """The graph gives whether all is within tolerance, then each input's largest error."""
        asked = self.computation
        if not asked.wrt:
            raise ArgumentError("wrt is empty", "name the inputs whose gradients are to be checked")
        given = {name: variable(spec) for name, spec in asked.inputs}
        cotangents = {name: variable(spec) for name, spec in asked.cotangents or ()}
        inputs = {name: cast(x, widest(x.dtype)) for name, x in given.items()}
        outputs = asked.read(inputs, limits)
        checked = weighted(outputs, None if asked.cotangents is None else cotangents)
        parts = [
            cast(part(y), FLOAT64)
            for y, _ in checked
            for part in ((real, imag) if y.dtype.kind == "c" else (real,))
            if y.size
        ]
        wrt = tuple(dict.fromkeys(asked.wrt))
        ok, errors = full((), True, BOOL), []
        for x in (inputs[name] for name in wrt):
            largest = full((), 0, FLOAT64)
            for y in parts if x.size else ():
                measured = self._differences(y, x)
                error = abs(reshape(by_rows(y, x), measured.shape) - measured)
                ok &= reductions.all(error <= self.atol + self.rtol * abs(measured))
                largest = maximum(largest, reductions.max(error))
            errors.append(largest)
        return Traced(Graph([*given.values(), *cotangents.values()], [ok, *errors]), ("ok",), wrt)

    def _differences(self, y: Tensor, x: Tensor) -> Tensor:
        def along(direction: complex) -> Tensor:
            steps = unit_directions(x) * (direction * self.step)
            (above,), (below,) = batch([y], {x: x + steps}), batch([y], {x: x - steps})
            return swap_last_axes(reshape(above - below, (x.size, y.size))) / (2 * self.step)

        return along(1) + along(1j) * 1j if x.dtype.kind == "c" else along(1)
