"""The GPU backend: CuPy's arrays and functions, code from NVRTC, and cuBLAS."""

import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager

from gradwire.cuda import compiler
from gradwire.cuda.device import Device
from gradwire.cuda.program import HostProgram, Program
from gradwire.cuda.steps import Steps
from gradwire.dtypes import Array
from gradwire.errors import LimitError
from gradwire.graph import Primitive, Tensor
from gradwire.planning.backend import Backend, Loop, Native, Resident, Unit
from gradwire.planning.cost import Cost
from gradwire.planning.interpreter import Step
from gradwire.planning.weights import Weights

# Rough guesses. They choose the thread that waits for the card, and never change a result.
_TIMES_AS_FAST_AS_A_CORE = 20
_CALL_SECONDS, _NODE_SECONDS, _STEP_SECONDS = 30e-6, 0.5e-6, 30e-6
_UNKNOWN_WAIT_SECONDS = 0.01


class Gpu(Backend):
    # CuPy's own kernels are compiled at first use too, and they flush subnormal float32 to zero.
    compiles_first = True

    def __init__(self, tf32: bool) -> None:
        self._device = Device(tf32)
        self._steps = Steps(self._device)
        # By the id of the host's array, which is kept too so that no other can get that id.
        self._kept = weakref.WeakKeyDictionary[Weights, dict[int, tuple[Array, Resident]]]()

    @property
    def device(self) -> str:
        return f"{self._device.name}, {self._device.memory_bytes / 2**30:.0f} GiB"

    @property
    def is_lost(self) -> bool:
        return self._device.is_lost

    def expands(self, primitive: Primitive) -> bool:
        return True

    def admit(self, cost: Cost) -> None:
        if cost.peak_bytes > self._device.memory_bytes:
            raise LimitError(
                f"the working memory's bytes are {cost.peak_bytes:,}, "
                f"and the GPU has {self._device.memory_bytes:,}",
                "use smaller tensors or split the batch",
            )

    def seconds(self, cost: Cost, is_native: bool) -> float:
        # A step may have to compile its kernel, and any work may queue behind another lane's.
        wait = _CALL_SECONDS if is_native and not self._device.is_busy else _UNKNOWN_WAIT_SECONDS
        launches = cost.nodes * (_NODE_SECONDS if is_native else _STEP_SECONDS)
        return wait + launches + cost.native_seconds / _TIMES_AS_FAST_AS_A_CORE

    def working(self) -> AbstractContextManager[object]:
        return self._device.lane()

    def placed(self, array: Array) -> Resident:
        return self._device.upload(array)

    def kept(self, weights: Weights, arrays: Sequence[Array]) -> Sequence[Resident]:
        copies = self._kept.setdefault(weights, {})
        for x in arrays:
            if id(x) not in copies:
                copies.setdefault(id(x), (x, self._device.upload(x)))
        return [copies[id(x)][1] for x in arrays]

    def fetched(self, array: Resident) -> Array:
        return self._device.download(array)

    def step(self, node: Tensor) -> Step:
        return self._steps(node)

    def supports(self, node: Tensor) -> bool:
        return compiler.supports(node)

    def panel_width(self, product: Tensor) -> int:
        return 0

    def load_stretch(self, unit: Unit) -> Native:
        return Program(self._device, unit)

    def load(self, unit: Unit) -> Native:
        return HostProgram(self._device, unit)

    def load_loop(self, unit: Unit) -> Loop:
        return HostProgram(self._device, unit).loop
