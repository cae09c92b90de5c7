"""What the GPU backend can compile, and how it compiles a schedule. This needs no device."""

from typing import NamedTuple

from cupy.cuda import nvrtc

from gradwire.cuda.accumulators import ACCUMULATORS, THREADS
from gradwire.cuda.instructions import ELEMENTWISE, HELPERS
from gradwire.cuda.loops import Loops
from gradwire.cuda.products import Gemm, expand_product
from gradwire.graph import Tensor
from gradwire.lowering.kernels import Buffer, Schedule
from gradwire.lowering.schedule import aligned
from gradwire.lowering.translate import TAKES_COMPLEX

# Round as the CPU does: keep subnormal numbers, and do not fuse a multiplication with an addition.
_OPTIONS = ("--std=c++17", "--device-as-default-execution-space", "--ftz=false", "--fmad=false")


class Launch(NamedTuple):
    name: str
    grid: tuple[int, int]
    buffers: tuple[int, ...]


class DeviceCode(NamedTuple):
    binary: bytes
    calls: list[Launch | Gemm]
    arguments: list[int]  # As in a Schedule.
    offsets: dict[int, int]
    arena_bytes: int


def supports(node: Tensor) -> bool:
    name, family = node.primitive.name, node.primitive.family
    if any(x.dtype.kind == "c" for x in (node, *node.args)):
        return name in TAKES_COMPLEX or family == "view"
    return name in ELEMENTWISE if family == "elementwise" else family != "routine"


def compile_schedule(schedule: Schedule, architecture: str) -> DeviceCode:
    """The schedule must not be staged: a card wants all the rows at once."""
    buffers, offsets = list(schedule.buffers), dict(schedule.offsets)
    top = arena_bytes = schedule.arena_bytes

    def scratch(buffer: Buffer) -> int:
        """Add a buffer that lasts for one of the schedule's kernels."""
        nonlocal top, arena_bytes
        offsets[len(buffers)] = top
        buffers.append(buffer)
        top += aligned(buffer.size * buffer.dtype.itemsize)
        arena_bytes = max(arena_bytes, top)
        return len(buffers) - 1

    names: dict[str, str] = {}  # By their text, so that equal layers share their kernels.
    calls: list[Launch | Gemm] = []
    for (kernel,), *_ in schedule.stages:
        top = schedule.arena_bytes
        for part in expand_product(kernel, scratch) if kernel.product else [kernel]:
            if isinstance(part, Gemm):
                calls.append(part)
                continue
            for text, grid, used in Loops(part, buffers, scratch).functions():
                calls.append(Launch(names.setdefault(text, f"kernel{len(names)}"), grid, used))
    kernels = (
        f'extern "C" __global__ void __launch_bounds__({THREADS}) {name}{text}'
        for text, name in names.items()
    )
    binary = (
        compile_source("\n".join([HELPERS, ACCUMULATORS, *kernels]), architecture) if names else b""
    )
    return DeviceCode(binary, calls, schedule.arguments, offsets, arena_bytes)


def compile_source(source: str, architecture: str) -> bytes:
    """CuPy's RawModule would flush subnormal numbers to zero, and keep every module for good."""
    program = nvrtc.createProgram(source, "plan.cu", (), ())
    try:
        nvrtc.compileProgram(program, (*_OPTIONS, f"--gpu-architecture=sm_{architecture}"))
        binary: bytes = nvrtc.getCUBIN(program)
        return binary
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"{error}: {nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)
