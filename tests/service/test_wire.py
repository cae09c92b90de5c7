"""The native reader and writer against the plain decoder, Python's float() and exact fractions."""

import json
import os
import random
import subprocess
import sys
from fractions import Fraction

import numpy as np
import pytest

from gradwire.dtypes import DTYPES
from gradwire.errors import GradwireError
from gradwire_service.api.compute import ComputeRequest
from gradwire_service.settings import Settings
from gradwire_service.wire import native, plain
from gradwire_service.wire.decode import Decoder
from gradwire_service.wire.encode import encode
from gradwire_service.wire.scanner import PADDING
from tests.agreement import TARGETS


@pytest.fixture(scope="module", params=TARGETS)
def decoder(request):
    return Decoder(Settings(), native.Codec(TARGETS[request.param]))


def outcome(decode, body):
    try:
        request, numbers = decode(
            ComputeRequest, (body.encode() if isinstance(body, str) else body) + PADDING
        )
        tensors = {**(request.cotangents or {}), **request.inputs}
        for name, x in (request.cotangents or {}).items():
            numbers.read(name, x)
        arrays = {name: numbers.read(name, x) for name, x in tensors.items()}
    except GradwireError as error:
        return type(error)
    return request.program, {name: (x.dtype, x.shape, x.tobytes()) for name, x in arrays.items()}


def read(decode, dtype, numbers):
    body = f'{{"program":"x","inputs":{{"x":{{"dtype":"{dtype}","data":[{",".join(numbers)}]}}}}}}'
    return np.frombuffer(outcome(decode, body)[1]["x"][2], dtype)


def random_floats(dtype, count):
    rng = np.random.default_rng(0)
    x = np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)
    usual = rng.normal(size=count) * 10.0 ** rng.integers(-6, 11, count)
    edges = [0, -0.0, 7.038531e-26, *2.0 ** np.arange(-149, 128), *10.0 ** np.arange(-45, 39)]
    return np.concatenate([x[np.isfinite(x)], usual, usual.round(2), edges], dtype=dtype)


def test_float32_is_written_short_and_reads_back_exactly(decoder):
    x = random_floats("float32", 60_000)
    text = encode({"x": x}, False, decoder.codec)
    numbers = json.loads(text, parse_float=str, parse_int=str)["x"]["data"]
    assert np.array(numbers, "float64").astype("float32").tobytes() == x.tobytes()

    def digits(number):
        return len(number.partition("e")[0].replace("-", "").replace(".", "").strip("0"))

    lengths = np.array([[digits(a), digits(str(b))] for a, b in zip(numbers, x, strict=True)])
    assert lengths[:, 0].max() == 9
    assert (lengths[:, 0] == lengths[:, 1]).mean() > 0.98  # NumPy's is the shortest there is.


LONGEST_NUMBERS = """
import json
import numpy as np
from gradwire_service.wire.encode import encode
from gradwire_service.wire.native import codec

longest = [-1.2345678901234567e-200, -1.2345678901234567e-5, np.float32(-1.2345678e-30), -(2**63)]
for number in longest:
    for count in range(1, 800):
        x = np.full(count, number)
        written = json.loads(encode({"x": x}, False, codec()))["x"]["data"]
        assert np.array_equal(np.array(written, x.dtype), x)
"""


def test_the_longest_numbers_are_written_inside_their_buffer():
    """Python's debug allocator aborts when it frees a block that has been overrun."""
    environment = os.environ | {"PYTHONMALLOC": "debug"}
    subprocess.run([sys.executable, "-c", LONGEST_NUMBERS], env=environment, check=True)


def test_numbers_are_written_as_people_would(decoder):
    x = np.array([1, -2.5, 0.1, 0, -0.0, 1e-4, 1.5e-5, 123456.79, 1e9, np.nan, -np.inf], "float32")
    text = '[1,-2.5,0.1,0,-0.0,0.0001,1.5e-05,123456.79,1e+09,"NaN","-Infinity"]'
    assert text in encode({"x": x}, False, decoder.codec).decode()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("spell", [str, lambda x: repr(float(x)), "{:.19E}".format])
def test_floats_are_read_natively_and_exactly(decoder, dtype, spell, monkeypatch):
    monkeypatch.delattr(plain, "convert")
    x = random_floats(dtype, 15_000)
    assert read(decoder.decode, dtype, map(spell, x)).tobytes() == x.tobytes()


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("way", ["decode", "decode_plainly"])
def test_numbers_beside_a_tie_round_to_their_own_side(decoder, dtype, way):
    low = np.random.default_rng(0).uniform(1, 9, 300).astype(dtype)
    high = np.nextafter(low, np.inf, dtype=dtype)
    ties = [(Fraction(float(a)) + Fraction(float(b))) / 2 for a, b in zip(low, high, strict=True)]
    for places in (17, 27):
        for nudge, expected in ((-1, low), (2, high)):
            numbers = [f"{int(tie * 10**places) + nudge}e-{places}" for tie in ties]
            np.testing.assert_array_equal(read(getattr(decoder, way), dtype, numbers), expected)


NUMBERS = [
    "0",
    "1",
    "1",
    "2",
    "-0",
    "-0.0",
    "2.0",
    "0.5",
    "255",
    "256",
    "-7",
    "1e2",
    "1E-3",
    "16777217",
    "65520",
    "9223372036854775807",
]
ODD = [
    "true",
    "null",
    "NaN",
    '"NaN"',
    '"-Infinity"',
    '"x"',
    "1e400",
    "1e-400",
    "3.5e38",
    "01",
    "1.",
    ".5",
    "-",
    "1e",
    "+1",
    "1.2.3",
    "1-2",
    "{}",
    "[]",
]


def random_body(draw):
    def nested(shape):
        if not shape:
            return draw.choice(ODD if draw.random() < 0.01 else NUMBERS[: draw.choice([4, 99])])
        size = shape[0] + (draw.random() < 0.02)
        return (
            "["
            + draw.choice([",", ", ", " ,\n"]).join(nested(shape[1:]) for _ in range(size))
            + "]"
        )

    def tensor():
        shape = draw.choices([0, 1, 1, 2, 2, 3, 4], k=draw.choice([0, 1, 1, 2, 3])) or [
            draw.choice([1, 70])
        ]
        if draw.random() < 0.3:
            return nested(shape)
        fields = [
            f'"data":{nested(shape)}'
            if draw.random() < 0.85
            else '"b64": "AAAAAAAA8D\\u0038="'.replace(
                "\\u0038", draw.choice(["8", "\\u0038", "!"])
            )
        ]
        fields += [f'"dtype":"{draw.choice(list(DTYPES))}"'] * draw.choice([0, 1, 1])
        fields += [f'"shape":{shape}'] * draw.randint(0, 1)
        return "{" + ",".join(draw.sample(fields, len(fields))) + "}"

    names = draw.choices(["x", "y", "data", "shape", "b64", 'q\\":[1]'], k=draw.randint(1, 2))
    inputs = ",".join(f'"{name}" :{tensor()}' for name in names)
    body = f'{{"program":"a[1]: \\\\","wrt":["N","x"],"inputs":{{{inputs}}}}}'
    for _ in range(draw.choice([0, 0, 0, 1, 2])):
        at = draw.randrange(len(body))
        body = body[:at] + draw.choice(["", *'[]{},:"\\ 0e-.N\0']) + body[at + draw.randint(0, 1) :]
    return body


def test_the_native_decoder_agrees_with_the_plain_one(decoder):
    draw, accepted = random.Random(0), 0
    for _ in range(4000):
        body = random_body(draw)
        fast, slow = outcome(decoder.decode, body), outcome(decoder.decode_plainly, body)
        accepted += isinstance(slow, tuple)
        # A body with two faults may be refused for either.
        assert fast == slow or (isinstance(fast, type) and isinstance(slow, type)), body
    assert accepted > 1000
