"""The reader: its messages, and that no text makes it run long or fail in its own code."""

import random

import numpy as np
import pytest

from gradwire.errors import GradwireError, LimitError
from gradwire.graph import Spec, tracing
from gradwire.limits import Limits
from gradwire.planning.plan import Plan
from gradwire.programs.computation import Computation
from gradwire.registry import OPS
from gradwire.transforms.functions import TRANSFORMS

INPUTS = {
    "x": np.arange(6.0).reshape(2, 3),
    "v": np.array([1.0, 2.0, 3.0], "float32"),
    "i": np.array([1, 0]),
    "m": np.array([True, False]),
    "z": np.array([[1 + 2j, 0], [1j, 3]]),
    "e": np.zeros((0, 3), "float16"),
    "u": np.array(3, "uint8"),
}


def run(program, limits=None, wrt=(), compiles=False):
    limits = limits or Limits()
    specs = tuple((name, Spec(x.shape, x.dtype)) for name, x in INPUTS.items())
    with tracing(limits):
        plan = Plan(Computation(program, specs, wrt=wrt).trace(limits).graph)
    plan.cost.check(limits)
    if compiles:
        plan.compile()
    return plan.run(list(INPUTS.values()))


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("y = x\nsofmax(y)", "line 2: there is no op 'sofmax'. Fix: use 'softmax'"),
        ("logits = x\nlogit + 1", "line 2: the name 'logit' is not defined. Fix: use 'logits'"),
        ("sum(x, axes=0)", "line 1, sum: has no argument 'axes'. Fix: use 'axis'"),
        ("h = x\n\nh @ h", "line 3, matmul: cannot multiply (2, 3) by (2, 3): 3 columns, 2 rows"),
        ("f = lambda a: a @ a\ny = 1\nvmap(f)(x)", "line 1, matmul: needs matrices"),
        ("y = 1\ngather(v, i + 2)", "line 2, gather: index 3 is out of range"),
        ("gather(v, v)", 'Fix: send the tensor with "dtype": "int64"'),
        ("x.T", "Fix: call an op: transpose(x)"),
        ("slogdet(z)", "Fix: unpack it"),
        ("sum(x, axis='rows')", "sum: got 'rows' for axis. Fix: give a whole number"),
        ("u + 300", "the literal 300 does not fit uint8"),
        ("(lambda f: f(f))(lambda f: f(f))", "a lambda calls itself"),
    ],
)
def test_messages(program, message):
    with pytest.raises(GradwireError) as caught:
        run(program)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        ("+".join(["v[0]"] * 1500), 1500),
        ("  a = 2\n  sum(v) * a", 12),
        ("x[0, 1] * (1 / 3)", 1 / 3),
        ("x[0, 1] * 10 ** 20", 1e20),
        ("sum(0 < v <= 2)", 2),
        ("u < 300", True),
        ("cast(0.1, 'float64')", 0.1),
        ("v = v * 2\nsum(v)", 12),
        ("grad(grad(lambda a: a ** 3))(2.0)", 12),
        ("slogdet(2 * eye(1))[0]", 1),
        ("1 / 0", np.inf),
    ],
    ids=lambda value: str(value)[:20],
)
def test_results(program, expected):
    assert run(program)[0] == expected


def doubling(first, line, last):
    return "\n".join([first, *(line.format(n=n + 1, p=n) for n in range(60)), last])


@pytest.mark.parametrize(
    "program",
    [
        doubling("f0 = lambda a: a", "f{n} = lambda a: f{p}(f{p}(a))", "f60(v)"),
        doubling("a0 = [1, 1]", "a{n} = [a{p}, a{p}]", "sum(a60)"),
        doubling("a0 = (v, v)", "a{n} = (a{p}, a{p})", "vmap(lambda a: a)(a60)"),
        doubling("f0 = lambda a: (a, a)", "f{n} = lambda a: f0(f{p}(a))", "vmap(f60)(v)"),
        "grad(" * 40 + "lambda a: tanh(a) * sin(a)" + ")" * 40 + "(v[0])",
        "hessian(" * 30 + "exp" + ")" * 30 + "(v)",
        "zeros([100000, 100000, 100000, 100000])",
        "jacobian(exp)(zeros(100000))",
        "x" + " " * 70_000,
    ],
    ids=range(9),
)
def test_programs_that_explode_are_refused(program):
    with pytest.raises(LimitError):
        run(program, Limits(max_graph_nodes=10_000))


@pytest.mark.parametrize(
    "program",
    [
        "-" * 60_000 + "x",
        "(" * 30_000 + "x" + ")" * 30_000,
        "x" + "[...]" * 12_000,
        "x" + "+x" * 30_000,
        "9 ** 9 ** 9 ** 9 * 10 ** 400",
        doubling("a0 = 3", "a{n} = a{p} * a{p}", "a60"),
        "1" * 60_000,
        "x\0",
        "x + '\ud800'",
    ],
    ids=range(9),
)
def test_extreme_text_is_refused(program):
    with pytest.raises(GradwireError):
        run(program)


ATOMS = [
    *INPUTS,
    *INPUTS,
    *[
        "0",
        "1",
        "-1",
        "2",
        "0.5",
        "1j",
        "True",
        "None",
        "[]",
        "[0]",
        "[1,0]",
        "[[1.5]]",
        "(0,1)",
        "exp",
    ],
]
ATOMS += ["'int32'", "'ij,jk'", "'relu'", "99999999999999999999", "...", "1e999", "b''"]


def random_expression(draw, depth):
    def parts(most):
        return [random_expression(draw, depth - 1) for _ in range(draw.randint(1, most))]

    if depth == 0 or draw.random() < 0.25:
        return draw.choice(ATOMS)
    form = draw.random()
    if form < 0.6:
        return f"{draw.choice(list(OPS))}({', '.join(parts(draw.choice([1, 2, 2, 4])))})"
    if form < 0.75:
        return (
            "("
            + draw.choice(
                [
                    "+",
                    "-",
                    "*",
                    "/",
                    "//",
                    "%",
                    "**",
                    "@",
                    "&",
                    "<",
                    "==",
                ]
            ).join([*parts(1), *parts(1)])
            + ")"
        )
    if form < 0.83:
        return f"{draw.choice(ATOMS)}[{draw.choice(',:').join(parts(2))}]"
    if form < 0.88:
        return f"[{', '.join(parts(2))}]"
    options = ", ".join([f"lambda x: {parts(1)[0]}", *parts(2)[1:]])
    return f"{draw.choice(list(TRANSFORMS))}({options})({', '.join(parts(1))})"


@pytest.mark.parametrize("seed", range(8))
def test_random_text_gives_a_result_or_our_own_error(seed):
    draw, answered = random.Random(seed), 0
    for _ in range(1000):
        program = random_expression(draw, draw.randint(1, 3))
        try:
            run(program, wrt=("x", "v", "z", "e"), compiles=draw.random() < 0.05)
            answered += 1
        except GradwireError:
            pass
        except Exception as error:
            error.add_note(program)
            raise
    assert answered > 100
