"""What the CPU backend can compile, and how it compiles a schedule."""

import math
from typing import NamedTuple

from gradwire.cpu.frame import Frame, poll
from gradwire.cpu.instructions import ELEMENTWISE
from gradwire.cpu.loops import emit_loops
from gradwire.cpu.matmul import emit_product, tile_width
from gradwire.dtypes import FLOAT16, FLOAT32
from gradwire.graph import Tensor
from gradwire.lowering.kernels import Schedule
from gradwire.lowering.translate import TAKES_COMPLEX
from gradwire.native.builder import Function, Module
from gradwire.native.engine import compile_module
from gradwire.native.target import Target
from gradwire.native.values import I32, POINTER


class ObjectCode(NamedTuple):
    code: bytes
    arena_bytes: int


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


def compile_schedule(schedule: Schedule, target: Target) -> ObjectCode:
    """Print `entry(addresses, arena, stop_flag)`, which is 0 if all went well, and compile it."""
    module = Module(target)
    entry = Function(module, [POINTER] * 3, I32)
    addresses, arena, stop = entry.parameters
    places = {number: arena.offset(offset) for number, offset in schedule.offsets.items()}
    for position, number in enumerate(schedule.arguments):
        places[number] = addresses.offset(position, POINTER).load(POINTER)
    scratch, scratch_bytes = arena.offset(schedule.arena_bytes), 0
    for stage in schedule.stages:
        with entry.loop(stage.turns) as turn:
            poll(stop)
            for kernel in stage.kernels:
                frame = Frame(module, kernel, schedule.buffers)
                (emit_product if kernel.product else emit_loops)(frame, kernel)
                scratch_bytes = max(scratch_bytes, frame.scratch_bytes)
                pointers = [places[number] for number in frame.parameters]
                status = entry.call(frame.finish(), I32, turn, stop, scratch, *pointers)
                entry.finish_if(status.ne(0), status)
    entry.finish(0)
    module.define(entry, "entry")
    return ObjectCode(compile_module(module), schedule.arena_bytes + scratch_bytes)
