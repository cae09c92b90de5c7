"""Compiled code on the card, and the two ways to run it: on resident arrays, or from the host."""

import math
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from gradwire.cuda.accumulators import THREADS
from gradwire.cuda.compiler import DeviceCode, Launch, compile_schedule
from gradwire.cuda.device import Device, Lane
from gradwire.dtypes import INT32, UINT8, Array
from gradwire.graph import Spec
from gradwire.lowering.schedule import aligned, lower
from gradwire.planning.backend import Resident, Unit
from gradwire.planning.cache import Cache
from gradwire.planning.interpreter import StopFlag

# A plan that one CPU core would need this long for gains nothing from a graph. It runs kernel by
# kernel, and can be stopped between them.
_SLOW_SECONDS = 1.0
_GRAPHS_PER_PLAN = 32  # One for each lane and each set of weights.
# Beyond this the driver does better: it copies one piece to pinned memory while it sends another.
_MOST_PINNED_BYTES = 4 << 20
_FAULT = Spec((), INT32)


def _without_flag(args: Sequence[Any]) -> tuple[Sequence[Any], StopFlag | None]:
    return (args[:-1], args[-1]) if args and isinstance(args[-1], StopFlag) else (args, None)


class Program:
    def __init__(self, device: Device, unit: Unit) -> None:
        schedule = lower(unit.graph, unit.carried, staged=False)
        code: DeviceCode = unit.compiler(compile_schedule, schedule, device.architecture)
        self.device, self.arena_bytes, self._outputs = device, code.arena_bytes, unit.outputs
        self._code = code._replace(binary=b"")
        self._is_slow = unit.cost.native_seconds > _SLOW_SECONDS
        self._graphs = Cache[Any](_GRAPHS_PER_PLAN)
        with device.lane():
            module = cupy.cuda.Module()
            if code.binary:
                module.load(code.binary)
            names = {call.name for call in code.calls if isinstance(call, Launch)}
            self._kernels = {name: module.get_function(name) for name in names}

    def _enqueue(
        self, lane: Lane, arguments: Sequence[int], arena: int, fault: int, stop: StopFlag | None
    ) -> None:
        addresses = {buffer: arena + offset for buffer, offset in self._code.offsets.items()}
        addresses.update(zip(self._code.arguments, arguments, strict=True))
        for call in self._code.calls:
            if stop and self._is_slow:
                lane.stream.synchronize()
                if stop[0]:
                    return
            if isinstance(call, Launch):
                pointers = [*(addresses[buffer] for buffer in call.buffers), fault]
                self._kernels[call.name](call.grid, (THREADS,), tuple(map(np.uint64, pointers)))
            else:
                lane.blas.multiply(call, addresses)

    def launch(
        self, lane: Lane, arguments: Sequence[int], arena: int, fault: int, stop: StopFlag | None
    ) -> None:
        """Replay the graph for these addresses, or run without one and capture it for next time."""
        key = (lane, arena, fault, *arguments)
        if graph := self._graphs.get(key):
            graph.launch(lane.stream)
            return
        # This first run also has the driver and cuBLAS load their kernels, outside the capture.
        self._enqueue(lane, arguments, arena, fault, stop)
        if self._code.calls and not self._is_slow:
            lane.stream.begin_capture()
            try:
                self._enqueue(lane, arguments, arena, fault, None)
            finally:
                graph = lane.stream.end_capture()
            self._graphs.put(key, graph)

    def __call__(self, *args: Any) -> tuple[Resident, ...] | None:
        """Run on resident arrays. They lie elsewhere each time, so no graph is kept."""
        arrays, stop = _without_flag(args)
        with self.device.lane() as lane:
            inputs = [cupy.ascontiguousarray(x) for x in arrays]
            outputs = tuple(cupy.empty(*spec) for spec in self._outputs)
            arena, fault = cupy.empty(self.arena_bytes, UINT8), cupy.zeros(*_FAULT)
            arguments = [x.data.ptr for x in (*inputs, *outputs)]
            self._enqueue(lane, arguments, arena.data.ptr, fault.data.ptr, stop)
            return None if fault.get() or (stop and stop[0]) else outputs


class _Layout:
    """Where a step's inputs, fault flag and outputs lie in a lane's workspace.

    The small ones come first, as one row that has a twin in pinned memory. The flag is between
    the inputs and the outputs: one copy sends the inputs and clears it, and one fetches the rest.
    """

    def __init__(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> None:
        specs, self.flag = [*inputs, _FAULT, *outputs], len(inputs)
        sizes = [aligned(math.prod(shape) * dtype.itemsize) for shape, dtype in specs]
        self.offsets, self.size = [0] * len(specs), 0
        small, large = list[int](), list[int]()
        for number, size in enumerate(sizes):
            fits = number == self.flag or self.size + size <= _MOST_PINNED_BYTES
            (small if fits else large).append(number)
            if fits:
                self.offsets[number], self.size = self.size, self.size + size
        self.row = np.dtype(
            {
                "names": [str(number) for number in small],
                "formats": [(specs[number].dtype, specs[number].shape) for number in small],
                "offsets": [self.offsets[number] for number in small],
                "itemsize": self.size,
            }
        )
        for number in large:
            self.offsets[number], self.size = self.size, self.size + sizes[number]
        self.small_inputs, self.large_inputs = (
            [n for n in ns if n < self.flag] for ns in (small, large)
        )
        self.small_outputs, self.large_outputs = (
            [n for n in ns if n > self.flag] for ns in (small, large)
        )


class HostProgram:
    """Runs a program on arrays that come from the host, and brings its outputs back."""

    def __init__(self, device: Device, unit: Unit) -> None:
        self._program, self._outputs = Program(device, unit), unit.outputs
        self._inputs = unit.inputs[unit.carried : len(unit.inputs) - unit.weights]
        self._layout, self._weights = _Layout(self._inputs, self._outputs), unit.weights
        self._tables = [device.upload(table) for table in unit.tables]

    def __call__(self, *args: Any) -> Any:
        arrays, stop = _without_flag(args)
        count = len(arrays) - self._weights
        inputs, fixed = arrays[:count], arrays[count:]
        if [
            isinstance(x, np.ndarray | np.generic) and (x.shape, x.dtype) for x in inputs
        ] != self._inputs:
            return NotImplemented
        outputs = tuple(np.empty(*spec) for spec in self._outputs)
        stacks = [[x[None] for x in group] for group in (inputs, outputs)]
        return outputs if self._take_steps(1, (), stacks[0], fixed, stacks[1], stop) else None

    def loop(
        self,
        state: Sequence[Resident],
        stacks: Sequence[Array],
        fixed: Sequence[Resident],
        outputs: Sequence[Array],
        stop: StopFlag | None,
    ) -> int:
        return self._take_steps(len(stacks[0]), state, stacks, fixed, outputs, stop)

    def _take_steps(
        self,
        count: int,
        state: Sequence[Resident],
        inputs: Sequence[Array],
        fixed: Sequence[Resident],
        outputs: Sequence[Array],
        stop: StopFlag | None,
    ) -> int:
        """Queue all the steps, wait once, and give the number that went well."""
        layout, program, flag = self._layout, self._program, self._layout.flag
        stacks = [*inputs, np.zeros(count, INT32), *outputs]
        with program.device.lane() as lane:
            rows = lane.pinned(count * layout.row.itemsize).view(layout.row)
            for n in (*layout.small_inputs, flag):
                rows[str(n)] = stacks[n]
            for n in layout.large_inputs:
                stacks[n] = np.ascontiguousarray(stacks[n])
            workspace = lane.workspace(layout.size + program.arena_bytes)
            base, stream, first_row = workspace.data.ptr, lane.stream.ptr, rows.ctypes.data
            places, split = [base + at for at in layout.offsets], layout.offsets[flag]
            arguments = [
                *(x.data.ptr for x in state),
                *places[:flag],
                *(x.data.ptr for x in (*fixed, *self._tables)),
                *places[flag + 1 :],
            ]
            send, fetch = runtime.memcpyHostToDevice, runtime.memcpyDeviceToHost
            for step in range(count):
                if stop and stop[0]:
                    break
                row = first_row + step * rows.itemsize
                runtime.memcpyAsync(base, row, split + INT32.itemsize, send, stream)
                for n in layout.large_inputs:
                    x = stacks[n][step, ...]
                    runtime.memcpyAsync(places[n], x.ctypes.data, x.nbytes, send, stream)
                program.launch(lane, arguments, base + layout.size, places[flag], stop)
                runtime.memcpyAsync(row + split, base + split, rows.itemsize - split, fetch, stream)
                for n in layout.large_outputs:
                    y = stacks[n][step, ...]
                    runtime.memcpyAsync(y.ctypes.data, places[n], y.nbytes, fetch, stream)
            lane.stream.synchronize()
            if stop and stop[0]:
                return 0
            for n in layout.small_outputs:
                stacks[n][...] = rows[str(n)]
            (faults,) = rows[str(flag)].nonzero()
            return int(faults[0]) if len(faults) else count
