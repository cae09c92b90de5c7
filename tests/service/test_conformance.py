import json
from pathlib import Path

import pytest

from tests.gpu.cards import gpu_environment, sample
from tests.servers import IS_THOROUGH, serving, wait_for
from tests.service.case_checker import check

FILES = sorted((Path(__file__).parents[1] / "cases").glob("*.jsonl"))
CASES = [json.loads(line) for path in FILES for line in path.read_text().split("\n") if line]
BLOCK = 12


def failures(server, cases):
    for case in cases:
        body = case["body"] if "body" in case else json.dumps(case["request"])
        reply = server.client.post(case["path"], content=body, headers=case.get("headers"))
        try:
            check(case, reply.status_code, reply.content)
        except ValueError as error:
            yield f"{case['name']}: {error}"


@pytest.mark.parametrize("mode", ["never", "always", "auto"])
def test_cases(mode):
    cases, failed = CASES, []
    if mode != "auto" and not IS_THOROUGH:  # That mode both interprets and compiles each case.
        cases = cases[::12]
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


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["never", "auto"])
def test_cases_on_gpu(mode):
    cases = sample(CASES, 30)
    with serving("--compile", mode, **gpu_environment()) as server:
        failed = list(failures(server, (case for case in cases for _ in ("first", "replayed"))))
        plans = server.plans()
    assert failed == []
    assert plans["failed"] == 0
    assert (plans["compiled"] > 0) == (mode != "never")
