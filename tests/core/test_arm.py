"""Compiles for NEON, links with a small main, and runs the result under QEMU."""

import shutil
import subprocess

import numpy as np
import pytest

import gradwire as gw
from gradwire.cpu.backend import compile_schedule
from gradwire.lowering.schedule import lower
from gradwire.native.builder import Function, Module
from gradwire.native.engine import compile_module
from gradwire.native.target import Target
from gradwire.native.values import I32, I64, POINTER
from gradwire.planning.simplify import simplify
from tests.agreement import assert_agree, plan_for
from tests.core.random_programs import random_program

NEON = Target("aarch64-unknown-linux-gnu", "generic", "+neon")
LINKER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
pytestmark = pytest.mark.skipif(
    not (shutil.which(LINKER) and shutil.which(EMULATOR)), reason=f"needs {LINKER} and {EMULATOR}"
)


def main_code(arrays, output_sizes, arena_bytes):
    """A main that holds the inputs, calls the plan and writes its outputs."""
    module = Module(NEON)
    main = Function(module, [], I32)
    outputs = [main.call("malloc", POINTER, main.index(size)) for size in output_sizes]
    addresses = main.array(POINTER, len(arrays) + len(outputs))
    for position, pointer in enumerate([*map(main.table, arrays), *outputs]):
        addresses.offset(position, POINTER).store(pointer)
    arena = main.call("malloc", POINTER, main.index(arena_bytes))
    no_team = main.constant(POINTER, 0)
    status = main.call("entry", I32, addresses, arena, main.table(b"\0"), no_team)
    for pointer, size in zip(outputs, output_sizes, strict=True):
        main.call("write", I64, main.constant(I32, 1), pointer, main.index(size))
    main.finish(status)
    module.define(main, "main")
    return compile_module(module)


def check_on_arm(function, arrays, folder):
    plan = plan_for(function, *arrays)
    expected = plan.run(arrays)
    code = compile_schedule(lower(simplify(plan.graph, expand=lambda primitive: True)), NEON)
    (folder / "plan.o").write_bytes(code.code)
    (folder / "main.o").write_bytes(
        main_code(arrays, [y.nbytes for y in expected], code.arena_bytes)
    )
    subprocess.run([LINKER, "-static", "main.o", "plan.o", "-lm"], cwd=folder, check=True)
    with (folder / "out").open("w+b") as out:
        subprocess.run([EMULATOR, "a.out"], cwd=folder, stdout=out, check=True, timeout=120)
        out.seek(0)
        for y in expected:
            assert_agree(np.frombuffer(out.read(y.nbytes), y.dtype).reshape(y.shape), y, 2000)


# Complex products run in NumPy, which is not there to call.
@pytest.mark.parametrize(
    "seed", [n for n in range(1000, 1022) if random_program(n)[1][0].dtype.kind != "c"]
)
def test_random_programs(seed, tmp_path):
    check_on_arm(*random_program(seed), tmp_path)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_layer_and_its_gradients(dtype, tmp_path):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape).astype(dtype) / 9 for shape in ((37, 1100), (1100, 53), 53)]
    both = gw.value_and_grad(
        lambda *xs: gw.sum(gw.log_softmax(gw.dense(*xs, "gelu"))[:, 0]), [0, 1, 2]
    )
    check_on_arm(both, arrays, tmp_path)
