"""What the conformance cases leave out: other routes, limits and odd callers."""

import numpy as np
import pytest

from gradwire.library import PUBLIC
from gradwire.registry import OPS
from tests.servers import check_readme_call, serving, wait_for


def test_the_readmes_call_gives_the_readmes_reply(server):
    check_readme_call(server)


def test_the_server_describes_itself(server, backend):
    assert [server.client.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 200]
    ops = {op["name"]: op for op in server.client.get("/v1/ops").json()["ops"]}
    assert set(ops) == set(OPS) <= set(PUBLIC)
    assert all(op["description"] for op in ops.values())
    assert ops["eye"]["signature"] == "eye(n, dtype='float32')"
    info = server.client.get("/v1/info").json()
    assert info["backend"] == backend.get("GRADWIRE_BACKEND", "cpu")
    assert info["limits"]["max_body_bytes"] == 64 << 20


@pytest.mark.parametrize(
    ("method", "path", "status"), [("GET", "/v1/compute", 405), ("POST", "/v1/nothing", 404)]
)
def test_routing_errors_are_problem_details(server, method, path, status):
    reply = server.client.request(method, path)
    assert (reply.status_code, reply.json()["status"]) == (status, status)
    assert reply.headers["content-type"] == "application/problem+json"


def test_an_integer_input_may_give_a_size(server):
    for count in (3, 4, 3):
        inputs = {
            "x": [1, 2],
            "ids": {"dtype": "int32", "data": [2, 2]},
            "n": {"dtype": "int64", "data": count},
        }
        reply = server.compute("unsorted_segment_sum(x, ids, n)", inputs=inputs)
        assert reply.json()["outputs"]["result"]["data"] == [0, 0, 3, 0][:count]


def test_a_bare_cotangent_keeps_float64_digits(server):
    inputs = {"x": {"dtype": "float64", "data": [1]}}
    reply = server.compute("y = x", inputs=inputs, wrt=["x"], cotangents={"y": [0.1]})
    assert reply.json()["gradients"]["x"]["data"] == [0.1]


def test_a_repeated_request_with_new_numbers_gets_new_answers(server):
    for shape in [(3, 2), (3, 2), (2, 3), (6,), (300, 1000), (3, 2)]:
        x = np.random.default_rng().integers(0, 9, shape)
        reply = server.compute("sum(x, axis=0)", inputs={"x": x.tolist()})
        assert reply.json()["outputs"]["result"]["data"] == x.sum(0).ravel().tolist()


def test_a_chunked_body_with_a_byte_order_mark_is_read(server):
    chunks = [b'\xef\xbb\xbf{"program": "x", "inpu', b'ts": {"x": [1,', b"2]}}"]
    reply = server.client.post("/v1/compute", content=iter(chunks))
    assert reply.json()["outputs"]["result"]["data"] == [1, 2]


def test_names_stay_text(server):
    name = '"</script>\n\u00b5'
    reply = server.compute("\u00b5 * 2", inputs={name: [1], "\u00b5": [2]}, wrt=[name])
    assert reply.json()["gradients"][name]["data"] == [0]
    assert reply.json()["outputs"]["result"]["data"] == [4]
    half_a_pair = r'{"program":"1","inputs":{"\ud800":1},"wrt":["\ud800"]}'
    assert list(server.client.post("/v1/compute", content=half_a_pair).json()["gradients"]) == [
        "\ud800"
    ]


@pytest.fixture(scope="module")
def strict_server():
    limits = {"body_bytes": 5000, "json_depth": 8, "rank": 3, "program_bytes": 200}
    limits |= {"graph_nodes": 300, "memory_bytes": 10**6, "reply_bytes": 10**4, "flops": 10**7}
    with serving(
        **{f"GRADWIRE_MAX_{name.upper()}": str(n) for name, n in limits.items()}
    ) as server:
        yield server


@pytest.mark.parametrize(
    ("setting", "program", "x"),
    [
        ("max_body_bytes", "x", [1] * 3000),
        ("max_json_depth", "x", [[[[[[[1]]]]]]]),
        ("max_rank", "sum(x)", [[[[1]]]]),
        ("max_rank", "x[None]", [[[1]]]),
        ("max_program_bytes", "x" + " " * 200, 1),
        ("max_graph_nodes", "grad(" * 8 + "tanh" + ")" * 8 + "(x)", 1),
        ("max_memory_bytes", "sum(arange(10 ** 6) * x)", 1),
        ("max_reply_bytes", "zeros(10 ** 4)", 1),
        ("max_flops", "sum(broadcast_to(x, 10 ** 8))", 1),
    ],
)
def test_a_refusal_names_its_limit(strict_server, setting, program, x):
    reply = strict_server.compute(program, inputs={"x": x})
    assert (reply.status_code, setting in reply.json()["detail"]) == (413, True)


def test_a_chunked_body_is_held_to_the_limit(strict_server):
    reply = strict_server.client.post("/v1/compute", content=iter([b" " * 3000] * 3))
    assert reply.status_code == 413


def test_auto_compiles_only_what_comes_again_and_keeps_a_bounded_number():
    with serving("--max-cached-plans", 3) as server:
        for n in range(8):
            server.compute(f"x + {n}", inputs={"x": 1})
        assert server.plans() == {"cached": 3, "compiled": 0, "failed": 0, "waiting": 0}
        server.compute("x + 7", inputs={"x": 1})
        wait_for(lambda: server.plans()["compiled"] == 1)
