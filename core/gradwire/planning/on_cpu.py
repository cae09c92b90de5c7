"""The CPU backend: NumPy's arrays and functions, and code from LLVM."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from gradwire.cpu import backend, call
from gradwire.dtypes import Array
from gradwire.graph import Primitive, Tensor
from gradwire.lowering.schedule import lower
from gradwire.native.target import Target, host
from gradwire.planning.backend import Backend, Loop, Native, Unit
from gradwire.planning.cost import QUICK_SECONDS, Cost
from gradwire.planning.interpreter import Step, numpy_step
from gradwire.planning.weights import Weights


class Cpu(Backend):
    def __init__(self, target: Target | None = None) -> None:
        self._chosen = target

    @property
    def _target(self) -> Target:
        return self._chosen or host()

    @property
    def device(self) -> str:
        return f"{self._target.cpu}, {self._target.vector_bytes * 8}-bit vectors"

    def expands(self, primitive: Primitive) -> bool:
        return primitive.numpy is None

    def admit(self, cost: Cost) -> None:
        """The settings' limits are the only ones."""

    def seconds(self, cost: Cost, is_native: bool) -> float:
        return cost.native_seconds if is_native else cost.interpreted_seconds

    def working(self) -> AbstractContextManager[object]:
        return nullcontext()

    def placed(self, array: Array) -> Array:
        return array

    fetched = placed

    def kept(self, weights: Weights, arrays: Sequence[Array]) -> Sequence[Array]:
        return arrays

    def step(self, node: Tensor) -> Step:
        return numpy_step(node)

    def supports(self, node: Tensor) -> bool:
        return backend.supports(node, self._target)

    def panel_width(self, product: Tensor) -> int:
        return backend.panel_width(product, self._target)

    def _compiled(self, unit: Unit) -> backend.ObjectCode:
        schedule = lower(unit.graph, unit.carried, narrow=self._target.has_few_registers)
        code: backend.ObjectCode = unit.compiler(backend.compile_schedule, schedule, self._target)
        return code

    def load(self, unit: Unit) -> Native:
        is_slow = unit.cost.native_seconds > QUICK_SECONDS
        return call.load(self._compiled(unit), unit.inputs, unit.tables, unit.outputs, is_slow)

    load_stretch = load

    def load_loop(self, unit: Unit) -> Loop:
        return call.Loop(self._compiled(unit), unit.tables)


CPU = Cpu()
