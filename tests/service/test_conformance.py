import json
from pathlib import Path

import pytest

from tests.servers import serving, wait_for
from tests.service.case_checker import check

FILES = sorted((Path(__file__).parents[1] / "cases").glob("*.jsonl"))
BLOCK = 12


def failures(server, cases):
    for case in cases:
        body = case["body"] if "body" in case else json.dumps(case["request"])
        reply = server.client.post(case["path"], content=body, headers=case.get("headers"))
        try:
            check(case, reply.status_code, reply.content)
        except ValueError as error:
            yield f"{case['name']}: {error}"


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
@pytest.mark.parametrize("mode", ["never", "always", "auto"])
def test_cases(mode, path):
    cases, failed = [json.loads(line) for line in path.read_text().split("\n") if line], []
    with serving("--compile", mode) as server:
        for start in range(0, len(cases), BLOCK):
            block = cases[start : start + BLOCK]
            if mode == "auto":  # New, then queued for the compiler, then compiled.
                failed += failures(server, block * 2)
                wait_for(lambda: server.plans()["waiting"] == 0)
            failed += failures(server, block)
        plans = server.plans()
    assert failed == []
    assert plans["failed"] == 0
    assert (plans["compiled"] > 0) == (mode != "never")
