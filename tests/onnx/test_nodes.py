"""The onnx package's own node tests: every case is either refused at import or right."""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

from gradwire.errors import GradwireError, ModelFileError
from gradwire.limits import Limits
from gradwire.models import Definition, Model, predict
from gradwire.onnx import import_model
from gradwire.programs.runner import Runner
from tests.onnx.runners import INTERPRETING

with warnings.catch_warnings(action="ignore"):
    CASES = load_model_tests(kind="node")
# What they expect comes from NumPy's random numbers.
RANDOM = re.compile(r"test_training_dropout(_default)?(_mask)?")


def as_array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def check(case, model, runner):
    for inputs, expected in case.data_sets:
        given = dict(zip(model.definition.inputs, map(as_array, inputs), strict=True))
        outputs = predict(model, given, runner=runner)["outputs"]
        for actual, wanted in zip(outputs.values(), map(as_array, expected), strict=True):
            assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
            # The references round after every float16 step, and we round once.
            rtol, atol = (4e-3, 2e-3) if wanted.dtype == "float16" else (case.rtol, 1e-6)
            np.testing.assert_allclose(actual, wanted, rtol, max(atol, case.atol))


@pytest.fixture(scope="module")
def imported():
    models = {}
    for case in CASES:
        try:
            models[case.name] = import_model(case.model.SerializeToString())
        except ModelFileError as error:
            assert "not supported" in str(error), case.name
    return models


def test_every_case_within_our_ops_and_dtypes_passes(imported):
    failures, passed = {}, 0
    for number, case in enumerate(case for case in CASES if case.name in imported):
        model = imported[case.name]
        stored = Model(Definition.from_json(model.definition.to_json()), model.tensors)
        if RANDOM.fullmatch(case.name):
            with pytest.raises(GradwireError, match="at random"):
                check(case, stored, INTERPRETING)
            continue
        try:  # Compiling all would take minutes.
            check(case, stored, INTERPRETING if number % 8 else Runner(Limits()))
            passed += 1
        except (AssertionError, GradwireError) as error:
            failures[case.name] = str(error)[:300]
    assert failures == {}
    assert passed >= 500
    assert f"{passed:,} of" in (Path(__file__).parents[2] / "docs/onnx.md").read_text()
