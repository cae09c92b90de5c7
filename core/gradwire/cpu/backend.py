"""What the CPU backend can compile, and how it compiles a schedule."""

import math
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from gradwire.cpu.frame import Frame, poll
from gradwire.cpu.instructions import ELEMENTWISE, seconds
from gradwire.cpu.loops import emit_loops
from gradwire.cpu.matmul import emit_product
from gradwire.cpu.team_code import TASK, offer
from gradwire.cpu.tiling import tile_width
from gradwire.dtypes import FLOAT16, FLOAT32
from gradwire.graph import Tensor
from gradwire.lowering.kernels import Kernel, Schedule, Stage
from gradwire.lowering.schedule import aligned
from gradwire.lowering.translate import TAKES_COMPLEX
from gradwire.native.builder import Function, Module
from gradwire.native.engine import compile_module
from gradwire.native.target import Target
from gradwire.native.values import I32, POINTER, Index, Value

_WORTH_SHARING_SECONDS = 30e-6


class ObjectCode(NamedTuple):
    code: bytes
    arena_bytes: int
    shares: bool  # Whether it offers any work to the team.


def supports(node: Tensor, target: Target) -> bool:
    name, family = node.primitive.name, node.primitive.family
    dtypes = {x.dtype for x in (node, *node.args)}
    if any(dtype.kind == "c" for dtype in dtypes):
        return name in TAKES_COMPLEX
    if name == "cast" and node.dtype == FLOAT16 and node.args[0].dtype != FLOAT32:
        return False
    if name == "cast" and FLOAT16 in dtypes:
        return target.converts_float16
    return name in ELEMENTWISE if family == "elementwise" else family != "routine"


def panel_width(product: Tensor, target: Target) -> int:
    """How wide to pack a product's fixed right operand, or 0 to leave it as it is."""
    columns = product.shape[-1]
    if columns == 1 or not supports(product, target):
        return 0
    return math.prod(tile_width(columns, product.dtype, target))


class _Entry:
    """`entry(addresses, arena, stop_flag, team)` is 0 if all went well.

    The arena ends in memory of the calling thread's own. A helper brings the like.
    """

    def __init__(self, schedule: Schedule, target: Target) -> None:
        self.schedule, self.module = schedule, Module(target)
        self.function = Function(self.module, [POINTER] * 4, I32)
        *self.given, self.team = self.function.parameters
        self.own = self.given[1].offset(schedule.arena_bytes)
        self.own_bytes, self.shares = 0, False
        self.positions = {number: at for at, number in enumerate(schedule.arguments)}
        self.context = self.function.array(POINTER, len(self.given))

    def place(self, number: int, addresses: Value, arena: Value) -> Value:
        if number in self.positions:
            return addresses.offset(self.positions[number], POINTER).load(POINTER)
        return arena.offset(self.schedule.offsets[number])

    def printed(self, kernel: Kernel, may_share: bool) -> Frame:
        frame = Frame(self.module, kernel, self.schedule.buffers, may_share)
        (emit_product if kernel.product else emit_loops)(frame, kernel)
        frame.finish()
        self.own_bytes = max(self.own_bytes, frame.scratch_bytes)
        return frame

    def call_alone(self, frame: Frame, turn: Index) -> None:
        addresses, arena, stop = self.given
        pointers = [self.place(number, addresses, arena) for number in frame.parameters]
        frame.call(turn, 0, 1, stop, self.own, pointers)

    def call_with_team(self, frames: Sequence[Frame], turns: int, private: Collection[int]) -> None:
        """The parts are the turns if there are several, and else those of the one kernel."""
        task = Function(self.module, TASK, I32)
        context, first, end, own = task.parameters
        addresses, arena, stop = (context.offset(n, POINTER).load(POINTER) for n in range(3))
        own_bytes, places = max(frame.scratch_bytes for frame in frames), {}
        for number in sorted(private):
            dtype, size = self.schedule.buffers[number]
            places[number] = own.offset(own_bytes)
            own_bytes += aligned(size * dtype.itemsize)
        with task.loop(end, start=first) if turns > 1 else nullcontext(0) as turn:
            poll(stop)
            for frame in frames:
                pointers = [
                    places.get(n) or self.place(n, addresses, arena) for n in frame.parameters
                ]
                frame.call(turn, first, end, stop, own, pointers)
        task.finish(0)
        for at, pointer in enumerate(self.given):
            self.context.offset(at, POINTER).store(pointer)
        parts = turns if turns > 1 else frames[0].parts
        name = self.module.define(task)
        status = offer(self.team, name, self.context, parts, self.own, own_bytes)
        self.function.finish_if(status.ne(0), status)
        self.own_bytes, self.shares = max(self.own_bytes, own_bytes), True

    def add(self, stage: Stage) -> None:
        kernels, turns, private = stage
        frames = [
            self.printed(kernel, turns == 1 and seconds(kernel) >= _WORTH_SHARING_SECONDS)
            for kernel in kernels
        ]
        if turns > 1 and turns * sum(map(seconds, kernels)) >= _WORTH_SHARING_SECONDS:
            self.call_with_team(frames, turns, private)
            return
        with self.function.loop(turns) as turn:
            poll(self.given[2])
            for frame in frames:
                if frame.parts > 1:
                    self.call_with_team([frame], 1, ())
                else:
                    self.call_alone(frame, turn)


def compile_schedule(schedule: Schedule, target: Target) -> ObjectCode:
    entry = _Entry(schedule, target)
    for stage in schedule.stages:
        entry.add(stage)
    entry.function.finish(0)
    entry.module.define(entry.function, "entry")
    arena_bytes = schedule.arena_bytes + entry.own_bytes
    return ObjectCode(compile_module(entry.module), arena_bytes, entry.shares)
