"""The training routes: options, errors, datasets and jobs."""

import json
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from tests.servers import plain, serving, wait_for
from tests.service.networks import COUNT, DATA, NETWORK, WEIGHTS, counter, logits, losses, npz

ACCURACY = {"accuracy": "mean(argmax(logits, axis=1) == y)"}
ENDLESS = COUNT | {"epochs": 1_000_000, "background": True}


def name_of(path):
    return path.removeprefix("models/")


def test_digits(server):
    pytest.importorskip("sklearn")
    example = Path(__file__).parents[2] / "examples/digits.py"
    printed = subprocess.check_output([sys.executable, example, server.url], text=True)
    assert float(re.search(r"accuracy: (\S+)", printed)[1]) >= 0.95


def test_one_step_reports_the_loss_before_it(server, model):
    reply = server.post(f"{model}/train", data=DATA)
    loss = pytest.approx(losses(**DATA).mean(), rel=1e-12)
    assert reply == {
        "version": 2,
        "promoted": True,
        "steps": 1,
        "loss": loss,
        "history": [{"epoch": 1, "loss": loss}],
    }


def test_the_same_seed_gives_the_same_weights(server, model):
    for seed in (3, 3, 4):
        reply = server.post(
            f"{model}/train",
            data=DATA,
            epochs=3,
            batch_size=8,
            seed=seed,
            version=1,
            validation=0.2,
        )
        assert reply["steps"] == 15
    first, same, other = (
        server.weights(name_of(model), version=n)["w1"].tobytes() for n in (2, 3, 4)
    )
    assert first == same != other


def test_validation_rows_are_held_out_of_training(server):
    server.put(
        "models/seen",
        program="y = gather(w, i)",
        inputs={"i": {"dtype": "int64", "shape": [-1]}},
        parameters={"w": [0] * 20},
    )
    reply = server.post(
        "models/seen/train",
        **COUNT | {"data": {"i": list(range(20))}},
        loss="-sum(y)",
        epochs=2,
        batch_size=4,
        validation=0.25,
    )
    assert sorted(server.weights("seen")["w"]) == [0] * 5 + [2] * 15
    assert [one["validation_loss"] for one in reply["history"]] == [0, 0]


def test_frozen_parameters_stay(server, model):
    server.post(f"{model}/train", data=DATA, trainable=["?2"], optimizer="adamw")
    moved = {
        name for name, x in server.weights(name_of(model)).items() if (x != WEIGHTS[name]).any()
    }
    assert moved == {"w2", "b2"}


@pytest.mark.parametrize(("restores", "kept"), [(True, 3), (False, 5)])
def test_early_stopping(server, restores, kept):
    server.put("models/stops", **counter())
    stopping = {"patience": 2, "monitor": "miss", "restore_best": restores}
    fields = COUNT | {
        "data": {"x": [0, 0]},
        "metrics": {"miss": "abs(mean(y) - 3)"},
        "validation": 0.5,
    }
    reply = server.post("models/stops/train", **fields, epochs=50, early_stopping=stopping)
    assert [one["validation_metrics"]["miss"] for one in reply["history"]] == [2, 1, 0, 1, 2]
    assert (reply["best_epoch"], server.weights("stops")["w"][0]) == (3, kept)


def test_evaluate_is_exact_for_scores_that_are_no_mean(server, model):
    rng = np.random.default_rng(1)
    x, y = rng.normal(size=(400_000, 4)), rng.integers(0, 3, 400_000)
    server.send("PUT", "datasets/many", content=npz(x=x, y=y))
    reply = server.post(
        f"{model}/evaluate", dataset="many", metrics=ACCURACY | {"spread": "std(logits)"}
    )
    assert reply["loss"] == pytest.approx(losses(x, y).mean(), rel=1e-12)
    expected = {"accuracy": (logits(x).argmax(1) == y).mean(), "spread": logits(x).std()}
    assert reply["metrics"] == pytest.approx(expected, rel=1e-6)
    assert len(server.get(f"{model}/versions")["versions"]) == 1


@pytest.mark.parametrize(
    ("fields", "status", "mention"),
    [
        ({"loss": "mean(square(logits[:, :1] - y))"}, 422, "[rows, 1] and [rows]"),
        ({"loss": "mean(huber(logits[:, :1], y))", "batch_size": 1}, 422, "[rows, 1] and [rows]"),
        ({"metrics": {"hit": "mean(argmax(logits, 1, True) == y)"}}, 422, "the metric 'hit'"),
        ({"loss": "square(logits)"}, 422, "mean()"),
        ({"loss": "mean(x)"}, 422, "no trainable parameter"),
        ({"loss": "mean(logits - label)"}, 422, "'label' is not defined"),
        ({"loss": "mean(logits - h)", "data": DATA | {"h": logits(DATA["x"])}}, 422, "rename"),
        ({"data": DATA | {"y": DATA["y"][:9]}}, 422, "same number of rows"),
        ({"data": DATA | {"y": np.r_[DATA["y"][1:], 3]}, "batch_size": 7}, 422, "the label 3"),
        (
            {
                "loss": "mean(exp(logits * 9))",
                "optimizer": {"type": "sgd", "learning_rate": 1e3},
                "epochs": 9,
            },
            422,
            "at step 2",
        ),
        ({"loss": "sum(sqrt(abs(b1 - b1)))"}, 422, "'b1' is not finite"),
        ({"optimizer": {"type": "sgd", "betas": [0.9, 0.9]}}, 422, "sgd has no option 'betas'"),
        ({"trainable": ["v*"]}, 422, "matches no parameter"),
        ({"validation": 0.001}, 422, "0 of 50 rows"),
        ({"validation": "absent"}, 404, "no dataset"),
        ({"dataset": "too"}, 422, "one of them"),
        ({"early_stopping": {"monitor": "los"}}, 422, "'loss'"),
        ({"background": True, "loss": "mean(nothing)"}, 422, "'nothing'"),
    ],
)
def test_a_bad_run_says_why_and_stores_nothing(server, model, fields, status, mention):
    assert mention in server.post(f"{model}/train", status, **{"data": DATA} | fields)["detail"]
    assert len(server.get(f"{model}/versions")["versions"]) == 1


@pytest.mark.parametrize("background", [False, True])
def test_a_repeated_key_trains_once(server, model, background):
    request = {
        "json": plain({"data": DATA, "background": background}),
        "headers": {"Idempotency-Key": "k"},
    }
    first, again = (
        server.send("POST", f"{model}/train", 202 if background else 200, **request)
        for _ in range(2)
    )
    assert first == again
    if background:
        server.finished(first["job"])
    assert len(server.get(f"{model}/versions")["versions"]) == 2


def test_keep_versions_removes_only_its_own_kind(stores):
    with serving(**stores.environment) as server:
        server.put("models/c", **counter())
        server.post("models/c/train", **COUNT)
        for number in range(3, 10):
            server.post("models/c/train", **COUNT, keep_versions=2)
            if number == 4:
                server.put("models/c/aliases/pinned", version=4)
        assert [one["version"] for one in server.get("models/c/versions")["versions"]] == [
            9,
            8,
            4,
            2,
            1,
        ]
        wait_for(lambda: len(stores.files()) == 5)


SAVED = {
    "npz": npz(**DATA),
    "compressed": npz(np.savez_compressed, **DATA),
    "other layouts": npz(
        x=np.asfortranarray(DATA["x"]).astype(">f8"), y=DATA["y"].astype("int16"), spare=DATA["y"]
    ),
    "safetensors": safetensors.numpy.save(DATA),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_dataset_trains_as_its_numbers_do(server, model, content):
    reply = server.send("PUT", "datasets/d", 201, content=content)
    assert (reply["rows"], reply["tensors"]["x"]) == (50, {"dtype": "float64", "shape": [50, 4]})
    assert server.get("datasets/d") == reply
    options = {"epochs": 2, "batch_size": 16, "version": 1, "validation": "d", "metrics": ACCURACY}
    runs = [
        server.post(f"{model}/train", **source, **options)
        for source in ({"dataset": "d"}, {"data": DATA})
    ]
    assert runs[0]["history"] == runs[1]["history"]
    server.send("DELETE", "datasets/d", 204)
    server.get("datasets/d", 404)


def bomb(tmp_path):
    with zipfile.ZipFile(tmp_path / "z", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", bytes(10**6))
    return (tmp_path / "z").read_bytes()


def test_bad_datasets_are_refused_and_leave_nothing(tmp_path, stores):
    with serving("--max-upload-bytes", 100_000, **stores.environment) as server:
        for content, status, mention in [
            (npz(x=np.array([{}])), 422, "'x.npy'"),
            (npz(x=np.array(["a"])), 422, "'x' is <U1"),
            (npz(x=np.ones(3), y=np.ones(4)), 422, "same number of rows"),
            (npz(**DATA).replace(b"NUMPY", b"NUMBY"), 422, "cannot be read"),
            (bomb(tmp_path), 413, "max_upload_bytes"),
            (bytes(100_001), 413, "max_upload_bytes"),
            (iter([bytes(60_000)] * 2), 413, "max_upload_bytes"),
        ]:
            assert mention in server.send("PUT", "datasets/d", status, content=content)["detail"]
        assert server.get("datasets")["datasets"] == []
        assert not stores.files()
        assert not [*tmp_path.glob("scratch/*"), *server.folder.glob("gradwire-data/scratch/*")]


def test_a_job_streams_its_progress_and_matches_a_run_at_once(server, model):
    options = {"data": DATA, "epochs": 30, "batch_size": 8, "validation": 0.2, "version": 1}
    job = server.post(f"{model}/train", 202, **options, background=True)["job"]
    lines = server.client.get(f"/v1/jobs/{job}/events").text.split("\n\n")[:-1]
    events = [json.loads(line.removeprefix("data: ")) for line in lines]
    assert events[-1] == server.get(f"jobs/{job}")
    assert (events[-1]["state"], events[-1]["version"], events[-1]["progress"]) == (
        "succeeded",
        2,
        1,
    )
    assert events[-1]["history"] == server.post(f"{model}/train", **options)["history"]
    assert job in [one["job"] for one in server.get("jobs")["jobs"]]


def test_a_job_that_diverges_fails(server, model):
    job = server.post(f"{model}/train", data=DATA, loss="mean(log(logits))", background=True)["job"]
    ended = server.finished(job)
    assert (ended["state"], ended["error"]["code"]) == ("failed", "diverged")


def test_jobs_take_turns_and_can_be_cancelled(server):
    server.put("models/long", **counter())
    first, second = (
        server.post("models/long/train", **fields)["job"]
        for fields in (ENDLESS, ENDLESS | {"epochs": 5})
    )
    wait_for(lambda: server.get(f"jobs/{first}")["steps"])
    assert server.get(f"jobs/{second}")["state"] == "queued"
    assert server.send("DELETE", f"jobs/{first}")["state"] == "cancelled"
    assert server.finished(second)["version"] == 2
    assert server.weights("long")["w"][0] == 5


def test_a_rollback_is_not_undone_by_runs_under_way(server):
    if server.get("info")["device"].startswith("Stand-in"):
        pytest.skip("too much arithmetic for the GPU's stand-in")
    server.put("models/back", **counter(300_000))
    server.post("models/back/train", **COUNT)
    running = server.post("models/back/train", **ENDLESS | {"epochs": 15_000})["job"]
    waiting = server.post("models/back/train", **ENDLESS | {"epochs": 1, "version": 2})["job"]
    wait_for(lambda: server.get(f"jobs/{running}")["steps"])
    server.put("models/back/aliases/default", version=1)
    ended = [server.finished(job) for job in (running, waiting)]
    assert [(one["version"], one["promoted"]) for one in ended] == [(3, False), (4, False)]
    assert server.get("models/back")["version"] == 1


@pytest.mark.parametrize("end", ["kill", "terminate"])
def test_a_job_goes_on_from_its_checkpoint_after_a_restart(stores, end):
    rng = np.random.default_rng(0)
    options = {"dataset": "d", "epochs": 60, "batch_size": 1, "version": 1}
    with serving(**stores.environment) as server:
        server.put("models/m", **NETWORK)
        server.send(
            "PUT",
            "datasets/d",
            content=npz(x=rng.normal(size=(100_000, 4)), y=rng.integers(0, 3, 100_000)),
        )
        job = server.post("models/m/train", **options, background=True)["job"]
        told = [0]
        wait_for(lambda: told.append(server.get(f"jobs/{job}")["steps"]) or len(stores.files()) > 2)
        before = told[-2]  # The last report that is sure to be older than the checkpoint.
        written = server.get(f"jobs/{job}")["steps"]
        later = wait_for(lambda: (now := server.get(f"jobs/{job}"))["steps"] > written and now)
        assert later["state"] == "running"
        if end == "kill":
            server.kill()
    with serving(**stores.environment) as server:
        seen = []
        wait_for(
            lambda: seen.append(server.get(f"jobs/{job}")) or seen[-1]["state"] != "running", 120
        )
        assert min(one["steps"] for one in seen) >= before > 0
        assert seen[-1]["history"] == server.post("models/m/train", **options)["history"]
        assert (
            server.weights("m", version=2)["w1"].tobytes()
            == server.weights("m", version=3)["w1"].tobytes()
        )
        wait_for(lambda: len(stores.files()) == 4)
