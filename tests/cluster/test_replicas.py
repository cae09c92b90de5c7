"""What one replica acknowledges holds on the others."""

import json
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

from tests.cluster.services import paused
from tests.servers import serving_together, wait_for
from tests.service.networks import COUNT, counter, served

ROW = {"name": "x", "datatype": "FP32", "shape": [1]}


@pytest.fixture
def name(pair):
    pair[0].put(f"models/{(name := uuid.uuid4().hex)}", **counter())
    return name


def by_json(server, name):
    return served(server, name)[0]


def by_protocol(server, name):
    reply = server.client.post(f"/v2/models/{name}/infer", json={"inputs": [ROW | {"data": [0]}]})
    return int(reply.raise_for_status().json()["model_version"])


def by_raw_tensors(server, name):
    inputs = [ROW | {"parameters": {"binary_data_size": 4}}]
    text = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    length = "inference-header-content-length"
    reply = server.client.post(
        f"/v2/models/{name}/infer", content=text + bytes(4), headers={length: str(len(text))}
    ).raise_for_status()
    return int(json.loads(reply.content[: int(reply.headers[length])])["model_version"])


def by_chunks(server, name):
    content = iter([b'{"inputs":', b'{"x": [0]}}'])
    return server.send("POST", f"models/{name}/predict", content=content)["version"]


def by_large_body(server, name):
    content = b'{"inputs": {"x": [0]}}' + b" " * (1 << 20)
    return server.send("POST", f"models/{name}/predict", content=content)["version"]


@pytest.mark.parametrize("ask", [by_json, by_protocol, by_raw_tensors, by_chunks, by_large_body])
def test_the_next_request_sees_a_change_that_nothing_announced(pair, shared_stores, name, ask):
    """The catalogue is changed as a replica would, but with no notification to help."""
    pair[0].post(f"models/{name}/train", **COUNT)
    for number in (1, 2) * 3:
        shared_stores.sql(f"""UPDATE cluster SET generation = generation + 1;
            UPDATE aliases SET number = {number} FROM models WHERE id = model_id
            AND models.name = '{name}'""")
        assert [ask(pair[1], name) for _ in range(4)] == [number] * 4  # The last are replayed.


def test_versions_rollbacks_and_removals_show_at_once(pair, name):
    for turn in range(20):
        writer, reader = pair if turn % 2 else reversed(pair)
        writer.put(f"models/{name}/aliases/default", version=turn + 1)
        assert served(reader, name) == served(reader, name) == (turn + 1, turn)
        assert writer.post(f"models/{name}/train", **COUNT)["version"] == turn + 2
        assert served(reader, name) == (turn + 2, turn + 1)
        writer.put(f"models/{name}/aliases/default", version=1)
        assert served(reader, name) == (1, 0)
    pair[0].send("DELETE", f"models/{name}")
    assert pair[1].client.get(f"/v2/models/{name}/ready").status_code == 404
    pair[1].post(f"models/{name}/predict", 404, inputs={"x": [0]})


def test_a_replica_that_was_paused_serves_nothing_stale(pair, name):
    assert [served(pair[1], name) for _ in range(3)] == [(1, 0)] * 3
    with ThreadPoolExecutor() as pool, paused(pair[1].process):
        pair[0].post(f"models/{name}/train", **COUNT)
        waiting = pool.submit(served, pair[1], name)
        time.sleep(1.5)  # Longer than it gives the database to answer.
        pool.shutdown(wait=False)
    assert waiting.result() == (2, 1)


def test_steps_take_turns_fairly_and_a_key_trains_once(pair, name):
    def step(n):
        url, headers = f"{pair[n % 2].url}/v1/models/{name}/train", {"Idempotency-Key": str(n // 2)}
        reply = httpx.post(url, json=COUNT, headers=headers, timeout=60, verify=False)
        return reply.raise_for_status().json()

    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(step, range(80)))
    assert replies[::2] == replies[1::2]
    assert sorted(one["version"] for one in replies[::2]) == list(range(2, 42))
    assert served(pair[1], name) == (41, 40)


def test_a_busy_replica_does_not_keep_the_turn(pair, name):
    def steps(server):
        with httpx.Client(base_url=server.url, timeout=60, verify=False) as client:
            path = f"/v1/models/{name}/train"
            return [client.post(path, json=COUNT).json()["version"] for _ in range(10)]

    with ThreadPoolExecutor(5) as pool:
        *_, lone = pool.map(steps, [pair[0]] * 4 + [pair[1]])
    assert lone[4] < 30  # Were it starved, the other's forty would come first.


def test_any_replica_follows_and_cancels_a_job(pair, name):
    job = pair[0].post(f"models/{name}/train", **COUNT, epochs=10**6, background=True)["job"]
    with pair[1].client.stream("GET", f"/v1/jobs/{job}/events") as stream:
        events = (json.loads(line[5:]) for line in stream.iter_lines() if line)
        assert any(one["steps"] for one in events)
        assert pair[1].send("DELETE", f"jobs/{job}")["state"] == "cancelled"
        assert list(events)[-1]["state"] == "cancelled"
    assert pair[0].post(f"models/{name}/train", **COUNT)["version"] == 2


def test_odd_values_are_stored_or_refused_as_the_embedded_catalogue_would(server, name):
    reply = server.post(
        f"models/{name}/train",
        **COUNT,
        metrics={"nan": "log(-1 - mean(y * y))"},
        keep_versions=2**62,
    )
    assert reply["history"][0]["metrics"] == {"nan": "NaN"}
    server.put("models/other", 422, **counter(), **{"from": "a\0b"})
    server.post(f"models/{name}/predict", 404, inputs={"x": [0]}, version=2**62)


def test_a_job_passes_from_a_paused_trainer_and_a_dead_one_and_finishes_once(stores):
    roles = [["--role", role] for role in ("serve", "train", "train")]
    with serving_together(*roles, **stores.environment) as (front, *trainers):
        front.put("models/c", **counter(300_000))
        steps = 240_000
        options = COUNT | {"data": {"x": np.zeros(steps // 20)}, "epochs": 20, "batch_size": 1}

        def job_now():
            return stores.sql("SELECT owner, checkpoint <> 'null', steps FROM jobs")[0]

        with paused(trainers[1].process):
            job = front.post("models/c/train", **options, background=True)["job"]
            first, _, saved = wait_for(lambda: (now := job_now())[1] and now)
        with paused(trainers[0].process):
            second, _, resumed_at = wait_for(lambda: (now := job_now())[0] != first and now)
            assert saved <= wait_for(lambda: (now := job_now()[2]) != resumed_at and now)
        time.sleep(0.5)  # In which the first, awake again, must not take it back.
        assert job_now()[0] == second
        trainers[1].kill()
        ended = front.finished(job, 120)
        assert job_now()[0] not in (first, second)
        assert (ended["state"], ended["version"], ended["steps"]) == ("succeeded", 2, steps)
        assert [one["epoch"] for one in ended["history"]] == list(range(1, 21))
        assert set(front.weights("c")["w"]) == {steps}
        assert len(front.get("models/c/versions")["versions"]) == 2
        assert not [one for one in front.process.children() if "job_process" in one.cmdline()[-1]]
