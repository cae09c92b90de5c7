"""Models made from tables: what they learn, records, sensitivities, and what they must not see."""

import csv
import io
import json
import os
import uuid
from pathlib import Path

import numpy as np
import pytest

from benchmarks import tables as large
from gradwire.training.run import split_rows
from gradwire_service.api.models import PredictRequest
from gradwire_service.settings import Settings
from gradwire_service.wire.decode import Decoder
from gradwire_service.wire.native import codec
from gradwire_service.wire.scanner import PADDING
from tests.servers import serving

CHURN = list(csv.DictReader((Path(__file__).parents[2] / "examples/churn.csv").open()))
RECORD = {"Contract": "Monthly", "Tenure": 30, "Monthly Charges": 60.5, "Paperless": True}
RUN = {"epochs": 20, "batch_size": 32}


def upload(server, records):
    writer = csv.DictWriter(text := io.StringIO(), list(records[0]))
    writer.writeheader()
    writer.writerows(records)
    return server.send("PUT", f"datasets/{uuid.uuid4().hex}", content=text.getvalue())["name"]


def trained(server, records, target, run=RUN, **fields):
    name = upload(server, records)
    server.put(f"models/{name}/table", 201, dataset=name, target=target, **fields)
    server.post(f"models/{name}/train", dataset=name, **run)
    return name


def answers(server, name, records, **fields):
    return server.post(f"models/{name}/predict", records=records, **fields)["predictions"]


@pytest.fixture(scope="module")
def churn(server):
    return trained(server, CHURN, "Churn")


@pytest.mark.parametrize(
    ("loader", "metric", "judge", "least"),
    [
        ("load_breast_cancer", "accuracy", "accuracy_score", 0.93),
        ("load_diabetes", "r2", "r2_score", 0.25),
    ],
)
def test_real_data_is_learnt_and_its_slopes_are_right(server, loader, metric, judge, least):
    sklearn = pytest.importorskip("sklearn")
    from sklearn import datasets, model_selection

    bunch = getattr(datasets, loader)(**({"scaled": False} if metric == "r2" else {}))
    names = list(map(str, bunch.feature_names))
    rows = np.column_stack([bunch.data, bunch.target]).tolist()
    records = [dict(zip([*names, "y"], row, strict=True)) for row in rows]
    seen, unseen = model_selection.train_test_split(records, test_size=0.25, random_state=0)
    name = trained(server, seen, "y")
    found = answers(server, name, unseen, sensitivities=True)
    score = getattr(sklearn.metrics, judge)([x["y"] for x in unseen], [x["value"] for x in found])
    print(metric, score)
    assert score >= least
    for source in ({"records": unseen}, {"dataset": upload(server, unseen)}):
        scores = server.post(f"models/{name}/evaluate", **source)["metrics"]
        assert scores[metric] == pytest.approx(score, abs=1e-5)

    def followed(column, step):
        moved = answers(server, name, [x | {column: x[column] + step} for x in unseen])
        if metric == "r2":
            return np.array([x["value"] for x in moved])
        pairs = zip(moved, found, strict=True)
        return np.array([x["probabilities"][str(before["value"])] for x, before in pairs])

    for column, spread in zip(names, bunch.data.std(0), strict=True):
        step = spread / 50
        expected = (followed(column, step) - followed(column, -step)) / (2 * step)
        slopes = [x["sensitivities"][column] for x in found]
        np.testing.assert_allclose(slopes, expected, atol=2e-3 * abs(expected).max())


@pytest.mark.parametrize(
    ("labels", "task", "expected"),
    [
        (["no", "yes"], None, ["no", "yes"]),
        (["FALSE", "TRUE"], None, [False, True]),
        ([0, 1], None, [0, 1]),
        ([-3, 7.5], "classification", [-3, 7.5]),
        ([0, 1], "regression", pytest.approx([0, 1], abs=0.05)),
        ([1e12, 1e12 + 1], None, pytest.approx([1e12, 1e12 + 1], abs=0.05)),
    ],
)
def test_the_target_decides_the_task_and_the_values_type(server, labels, task, expected):
    records = [{"x": 1e12 + n % 2, "y": labels[n % 2]} for n in range(20)]
    run = {"epochs": 200, "optimizer": {"learning_rate": 0.01}}
    found = answers(server, trained(server, records, "y", run, task=task), records[:2])
    values = [one["value"] for one in found]
    assert values == expected
    assert isinstance(values[0], bool) == (labels[0] == "FALSE")


def test_blanks_unseen_categories_and_a_csvs_strings_are_served(server, churn):
    same = [
        (RECORD, {**RECORD, "Tenure": "30", "Paperless": "TRUE", "Contract": " Monthly"}),
        (RECORD, {**RECORD, "customerID": "C1", "Churn": None}),
        (RECORD | {"Contract": None}, RECORD | {"Contract": "Weekly"}),
        (RECORD | {"Monthly Charges": None}, RECORD | {"Monthly Charges": " "}),
        (RECORD | {"Contract": None}, RECORD | {"Contract": 10**500}),
    ]
    found = [answers(server, churn, list(pair), sensitivities=True) for pair in same]
    assert all(first == second for first, second in found)
    assert found[0][0] != found[2][0] != found[3][0]
    assert found[3][0]["sensitivities"]["Monthly Charges"] == 0
    assert found[0][0]["sensitivities"].keys() == {"Tenure", "Monthly Charges"}


@pytest.mark.parametrize(
    ("route", "fields", "mention"),
    [
        ("predict", {"records": [RECORD, {"Tenure": 1}]}, "record 1 lacks the column 'Monthly"),
        ("predict", {"records": [RECORD | {"tenur": 1}]}, "use 'Tenure'"),
        ("predict", {"records": [RECORD | {"Tenure": "long"}]}, "record 0, column 'Tenure'"),
        ("predict", {"records": [RECORD | {"Tenure": [1]}]}, "record 0, column 'Tenure'"),
        ("predict", {"records": [RECORD | {"Tenure": 10**400}]}, "record 0, column 'Tenure'"),
        ("predict", {"records": [RECORD | {"Tenure": 1e300}]}, "record 0 has no finite"),
        ("predict", {"records": [RECORD | {"Contract": {}}]}, "record 0, column 'Contract'"),
        ("predict", {"records": [RECORD, 3]}, "record 1 is 3"),
        ("predict", {"records": []}, "one or more"),
        ("predict", {"records": RECORD}, "one or more"),
        ("predict", {"records": [RECORD], "wrt": ["numbers"]}, "do not go with"),
        ("train", {"records": [RECORD]}, "lacks the column 'Churn'"),
        ("train", {"records": [RECORD | {"Churn": "Maybe"}]}, "use one of 'No', 'Yes'"),
        ("evaluate", {"records": [RECORD], "dataset": "d"}, "give one of them"),
    ],
)
def test_bad_records_are_named(server, churn, route, fields, mention):
    assert mention in server.post(f"models/{churn}/{route}", 422, **fields)["detail"]


def test_bad_tables_are_named(server, churn, model):
    def refusal(dataset=churn, **fields):
        return server.put("models/bad/table", 422, dataset=dataset, **fields)["detail"]

    assert "use 'Churn'" in refusal(target="churn")
    assert "no column 'id'" in refusal(target="Churn", ignore=["id"])
    assert "row 52, column 'Monthly Charges' is blank" in refusal(target="Monthly Charges")
    assert "must hold numbers" in refusal(target="Churn", task="regression")
    assert "no column is left" in refusal(target="Churn", ignore=list(RECORD))
    assert "1 distinct" in refusal(upload(server, [{"x": 1, "y": "a"}] * 2), target="y")
    assert "not records" in server.post(f"{model}/predict", 422, records=[RECORD])["detail"]
    server.get("models/bad", 404)


def test_records_a_job_and_a_reordered_file_train_as_the_dataset_does(server, churn):
    expected, base = server.weights(churn, version=2), {"version": 1, "promote": False, **RUN}
    reordered = upload(server, [dict(reversed(record.items())) for record in CHURN])
    for source in ({"records": CHURN}, {"dataset": reordered}):
        for background in (False, True):
            reply = server.post(f"models/{churn}/train", **source, **base, background=background)
            reply = server.finished(reply["job"]) if background else reply
            np.testing.assert_equal(server.weights(churn, version=reply["version"]), expected)


def test_an_old_version_keeps_its_own_encoding(server):
    name = trained(server, CHURN, "Churn")
    before = answers(server, name, [RECORD])
    server.put(f"models/{name}/table", dataset=name, target="Tenure", categorical=["customerID"])
    server.send("DELETE", f"datasets/{name}", 204)
    assert answers(server, name, [RECORD], version=2) == before


def test_held_out_rows_change_nothing_in_the_model(server):
    """Their numbers, targets and categories are replaced, and the predictions stay the same."""
    held_out = set(split_rows(len(CHURN), 0.2, seed=0)[1].tolist())
    spoilt = {"Contract": "Monthly", "Monthly Charges": 1e6, "Tenure": -500, "Churn": "Yes"}
    probes, found = [RECORD | {"Churn": "No", "Contract": x} for x in ("Rare", None)], []
    for change in ({}, spoilt):
        records = [x | change if n in held_out else x for n, x in enumerate(CHURN)]
        records[min(held_out)] = records[min(held_out)] | {"Contract": "Rare"}
        name = trained(server, records, "Tenure", RUN | {"validation": 0.2})
        found += answers(server, name, probes)
    assert found == [found[0]] * 4


def test_any_model_can_train_on_a_tables_numbers(server):
    name = upload(server, [{"x": x, "y": 3 * x, "kind": "a"} for x in range(5)])
    server.put(
        f"models/{name}", program="f = w * x", inputs={"x": {"shape": [-1]}}, parameters={"w": 2}
    )
    reply = server.post(f"models/{name}/evaluate", dataset=name, loss="mean(y - f)")
    assert reply["loss"] == 2


def test_all_records_share_one_envelope():
    decoder, requests = Decoder(Settings(), codec()), set()
    for records in ([RECORD], [{"a": 'NaN "]}', "b": [1]}, {"c": -1e-3}], CHURN * 9):
        body = json.dumps({"records": records, "sensitivities": True}).encode()
        request, numbers = decoder.decode(PredictRequest, body + PADDING)
        assert numbers.read_json(request.records) == records
        requests.add(id(request))
    assert len(requests) == 1


def test_broken_records_are_refused(server, churn):
    for records, status in [('[{"a": 1}', 400), ('[{"a": 1,}]', 400), ('[{"a":' * 99, 413)]:
        server.send("POST", f"models/{churn}/predict", status, content=f'{{"records": {records}}}')


@pytest.mark.skipif(not os.environ.get("CI"), reason="writes 460 MiB; set CI=true")
def test_a_million_rows_train_in_under_2_gib(tmp_path):
    large.write_csv(path := tmp_path / "big.csv", 1_000_000)
    with serving("--max-seconds", 120) as server:
        large.upload_and_train(server, path)
        path.unlink()
        assert server.get("datasets/big")["rows"] == 1_000_000
        run = server.get("models/big/versions")["versions"][0]["training"]
        assert run["validation_metrics"]["accuracy"] > 0.95
        assert large.peak_bytes(server) < 2 << 30
