"""Compares a reply with a conformance case. See tests/cases/README.md."""

import base64
import json
import math
from typing import Any

import numpy as np

Json = dict[str, Any]
NON_FINITE = ("NaN", "Infinity", "-Infinity")


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def finite(token: str) -> float:
    require(math.isfinite(float(token)), f"the reply is not strict JSON: it holds {token}")
    return float(token)


def parse(raw: bytes) -> Any:
    return json.loads(
        raw.decode(),
        parse_constant=finite,
        parse_float=finite,
        parse_int=lambda token: -0.0 if token == "-0" else int(token),
    )


def close(want: float, got: float, case: Json) -> bool:
    rtol, atol = case.get("rtol", 0), case.get("atol", 0)
    if not (math.isfinite(want) and math.isfinite(got)) or rtol == atol == 0:
        return repr(want) == repr(got)  # Tells -0.0 from 0.0 and matches NaN with NaN.
    return bool(abs(got - want) <= atol + rtol * abs(want))


def compare_tensor(want: Json, got: Json, where: str, case: Json) -> None:
    for key in ("dtype", "shape"):
        compare(want[key], got.get(key), f"{where}.{key}", case)
    dtype, expected = np.dtype(want["dtype"]).newbyteorder("<"), want["data"]
    field, other = (
        ("b64", "data") if case.get("request", {}).get("encoding") == "b64" else ("data", "b64")
    )
    require(field in got and other not in got, f"{where} must have {field} and no {other}")
    values = got[field]
    part = np.dtype("u1") if dtype.kind == "b" else np.empty(0, dtype).real.dtype
    if field == "b64":
        values = np.frombuffer(base64.b64decode(values, validate=True), part).tolist()
    require(
        isinstance(values, list) and len(values) == len(expected),
        f"{where} must hold {len(expected)} numbers",
    )
    for i, (w, g) in enumerate(zip(expected, values, strict=True)):
        message = f"{where}[{i}] is {g!r}, expected {w!r}"
        require(type(g) in (int, float) or g in NON_FINITE, message)
        if part.kind != "f":
            require(w == g, message)
        elif case.get("rtol") or case.get("atol"):
            require(close(float(w), float(g), case), message)
        else:
            require(close(float(part.type(float(w))), float(part.type(float(g))), case), message)
            if part == "<f4" and field == "data" and g not in NON_FINITE:
                require(float(f"{g:.9g}") == float(g), f"{message}: float32 needs at most 9 digits")


def compare(want: Any, got: Any, where: str, case: Json) -> None:
    """Raise ValueError at the first difference. A reply may add fields, but no tensors."""
    if isinstance(want, dict):
        require(isinstance(got, dict), f"{where} is {got!r}, expected an object")
        if isinstance(want.get("data"), list):
            compare_tensor(want, got, where, case)
            return
        if where in ("reply.outputs", "reply.gradients", "reply.max_error"):
            require(set(got) == set(want), f"{where} has {sorted(got)}, expected {sorted(want)}")
        for key, value in want.items():
            require(key in got, f"{where} lacks {key}")
            compare(value, got[key], f"{where}.{key}", case)
    elif isinstance(want, float):
        require(
            type(got) in (int, float) and close(want, float(got), case),
            f"{where} is {got!r}, expected {want}",
        )
    else:
        require(json.dumps(want) == json.dumps(got), f"{where} is {got!r}, expected {want!r}")


def check(case: Json, status: int, raw: bytes) -> None:
    expected = case.get("status", 200)
    require(
        status == expected,
        f"status {status}, expected {expected}: {raw[:160].decode(errors='replace')}",
    )
    reply = parse(raw)
    compare(case.get("expect", {}), reply, "reply", case)
    if status >= 400:
        for key in ("type", "title", "status", "detail", "code"):
            require(reply.get(key), f"the problem details lack {key}")
        compare(status, reply["status"], "reply.status", case)
        for text in case.get("mentions", []):
            require(text in reply["detail"], f"detail does not mention {text!r}: {reply['detail']}")
