"""One call on several threads: the same bits, and safe beside faults, threads, forks and exits."""

import subprocess
import sys
import threading

import numpy as np
import pytest

import gradwire as gw
from gradwire.cpu.backend import compile_schedule
from gradwire.cpu.team import yield_often
from gradwire.errors import DataError
from gradwire.lowering.schedule import lower
from gradwire.models import Initial, Input, create_model
from gradwire.native.target import host
from gradwire.planning.simplify import simplify
from gradwire.training import train
from tests.agreement import assert_agree, plan_for


@pytest.fixture(autouse=True)
def usual_cores_afterwards():
    yield
    gw.use_cores()
    yield_often(False)


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def wide(x):
    return gw.cast(x, "float64")


LARGE = {
    "columns": (lambda a, b: gw.tanh(a @ b), (45, 1300), (1300, 333)),
    "rows": (lambda a, b: a @ b, (3001, 70), (70, 21)),
    "turned": (lambda a, b: a.T @ b.T, (300, 1203), (150, 300)),
    "streamed": (lambda a, b: a.T @ b, (300, 1153), (300, 130)),
    "dots": (lambda a, b: a @ b, (2001, 300), (300, 5)),
    "deferred": (lambda a, b: gw.sqrt(abs(a @ b)), (1001, 40), (40, 200)),
    "batches": (lambda a, b: a @ b, (301, 17, 30), (301, 30, 19)),
    "map": (lambda x, y: gw.exp(x) * y, (1_000_003,), (1_000_003,)),
    "transpose": (lambda x: x.T * 2, (1003, 517)),
    "thin transpose": (lambda x: x.T * 2, (100_003, 7)),
    "total": (lambda x: (gw.sum(x * x), gw.max(x), gw.mean(wide(x))), (1_048_577,)),
    "row sums": (lambda x: gw.sum(x, 1), (1001, 700)),
    "few row sums": (lambda x: (gw.sum(x, 1), gw.any(x > 4, 1), x * 2), (3, 300_001)),
    "column sums": (lambda x: (gw.sum(x, 0), gw.argmin(x, 0)), (1001, 700)),
    "wide column sums": (lambda x: gw.sum(x, 0), (201, 5003)),
    "scans": (lambda x: (gw.cumsum(x, 0), gw.cumsum(x, 1)), (601, 1100)),
    "scatter": (gw.grad(lambda x: gw.sum(gw.gather(x, gw.arange(900) % 7) ** 2)), (9, 1500)),
    "attention": (lambda q, k: gw.softmax(gw.matmul(q, k, False, True)) @ k, *[(11, 90, 40)] * 2),
    "softmax": (gw.softmax, (3001, 300)),
    "conv": (lambda x, w: gw.conv(x, w, pads=1), (3, 8, 41, 41), (24, 8, 3, 3)),
}


@pytest.mark.parametrize("name", LARGE)
def test_any_number_of_threads_gives_the_same_bits(name):
    function, *shapes = LARGE[name]
    arrays = normal(*shapes)
    plan = plan_for(function, *arrays)
    expected = plan.run(arrays)
    assert compile_schedule(lower(simplify(plan.graph, lambda _: True)), host()).shares
    plan.compile()
    gw.use_cores(1)
    alone = plan.run(arrays)
    for pair in zip(alone, expected, strict=True):
        assert_agree(*pair, ulps=2000)
    kept = []  # Or a part that was skipped would find the right numbers in reused memory.
    for cores, yields in [(2, False), (3, False), (7, False), (1, True), (2, True)]:
        gw.use_cores(cores)
        yield_often(yields)
        kept.append(plan.run(arrays))
        assert [y.tobytes() for y in kept[-1]] == [y.tobytes() for y in alone]


def test_training_gives_the_same_bits():
    parameters = {"w": Initial((500, 300), "he_normal"), "v": Initial((300, 1), "he_normal")}
    inputs = {"x": Input((-1, 500), np.dtype("float32"))}
    model = create_model("h = relu(x @ w) @ v", inputs, parameters, loss="mean((h - y) ** 2)")
    data, found = dict(zip("xy", normal((640, 500), (640, 1)), strict=True)), set()
    for cores in (1, 2, 5):
        gw.use_cores(cores)
        found.add(train(model, data, epochs=2, batch_size=64).model.tensors["w"].tobytes())
    assert len(found) == 1
    assert model.tensors["w"].tobytes() not in found


YIELDING = """
import os, resource, subprocess, sys
import numpy as np
from gradwire.cpu.team import yield_often
from gradwire.models import Initial, Input, create_model
from gradwire.training import train

os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
width, rows, epochs = map(int, sys.argv[1:])
inputs, parameters = {"x": Input((-1, width), np.dtype("f"))}, {"w": Initial((width,) * 2, "zeros")}
model = create_model("y = x @ w", inputs, parameters, loss="mean((y - 1) ** 2)")
data = {"x": np.ones((1000, width), "f")}
train(model, data, batch_size=rows)
polite = "import os; [os.sched_yield() for _ in range(10**7)]"
rival = subprocess.Popen([sys.executable, "-c", polite])
for wanted in (False, True):
    yield_often(wanted)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw
    train(model, data, epochs=epochs, batch_size=rows)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw - before)
rival.kill()
"""


@pytest.mark.parametrize("sizes", [(16, 1, 60), (1000, 1000, 2)], ids=["short", "long"])
def test_background_steps_hand_over_the_core_more_often_than_linux_takes_it(sizes):
    command = [sys.executable, "-c", YIELDING, *map(str, sizes)]
    usual, yielding = map(int, subprocess.check_output(command).split())
    assert yielding > 2 * usual


def test_a_fault_in_any_part_is_reported():
    gw.use_cores(3)
    pick = gw.jit(lambda x, indices: gw.exp(gw.gather(x, indices)))
    x, indices = np.zeros(5), np.zeros(400_000, "int64")
    for position in (0, 200_000, 399_999):
        indices[position] = 9
        with pytest.raises(DataError, match="index 9 is out of range"):
            pick(x, indices)
        indices[position] = 0
        assert (pick(x, indices) == 1).all()


def test_callers_on_several_threads_share_the_team_and_no_scratch_memory():
    gw.use_cores(3)
    function, inputs = gw.jit(lambda x: gw.softmax(x @ x.T) @ x), normal(*[(300, 200)] * 4)
    expected, found = [function(x) for x in inputs], {}

    def repeat(n):
        found[n] = all(np.array_equal(function(inputs[n]), expected[n]) for _ in range(100))

    threads = [threading.Thread(target=repeat, args=(n,)) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == dict.fromkeys(range(4), True)


@pytest.mark.parametrize("count", [0, -1, 1.5, "2"])
def test_a_bad_count_is_refused(count):
    with pytest.raises(gw.GradwireError, match="whole number from 1 up"):
        gw.use_cores(count)


LIFE = """
import os, time
import numpy as np
import gradwire as gw
from gradwire.cpu.team import give_way_to

def threads():
    return len(os.listdir("/proc/self/task"))

square, x, busy = gw.jit(lambda x: x @ x), np.ones((300, 300)), np.array([9.0, 0, 2, 0, 1, 0])
before = threads()
gw.use_cores(4)
square(x[:9, :9])
assert threads() == before, "a small call started threads"
give_way_to(busy[::2], own=0)
for busy[2], helpers in [(2, 0), (1, 1), (0, 2)]:
    assert (square(x) == 300).all() and threads() == before + helpers

time.sleep(0.3)
used = time.process_time()
time.sleep(0.2)
assert time.process_time() - used < 0.05, "idle helpers spin"

if os.fork() == 0:
    os._exit(0 if (square(x) == 300).all() and threads() == 3 else 1)
assert os.wait()[1] == 0
square(x)
"""


def test_helpers_start_when_needed_give_way_sleep_and_survive_a_fork_and_the_exit():
    done = subprocess.run([sys.executable, "-c", LIFE], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
