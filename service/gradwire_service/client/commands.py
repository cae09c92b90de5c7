"""`push`, `train`, `predict` and `models`. Each gives the reply, and lines that tell it."""

import json
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from tqdm import tqdm

from gradwire_service.client.onnx_files import packed
from gradwire_service.client.remote import Failure, Remote

Outcome = tuple[Any, list[str]]
_POLL_SECONDS = 0.2


def _given(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _parsed(text: str | bytes, what: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise Failure(f"{what} is not JSON: {error}.") from None


def _printable(text: str) -> str:
    """Keep a name's control characters from the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _aligned(titles: Iterable[str], rows: Iterable[Iterable[Any]]) -> list[str]:
    cells = [[str(value) for value in row] for row in [titles, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _scores(epoch: Mapping[str, Any]) -> str:
    """Tell the validation's if there are any."""
    prefix = "validation_" if "validation_loss" in epoch else ""
    scores = {"loss": epoch[f"{prefix}loss"], **epoch.get(f"{prefix}metrics", {})}
    listed = ", ".join(f"{name} {float(value):.4g}" for name, value in scores.items())
    return prefix.replace("_", " ") + listed


def _about_model(reply: Mapping[str, Any]) -> list[str]:
    tensors = (
        (kind.removesuffix("s"), name, x["dtype"], x["shape"])
        for kind in ("inputs", "outputs")
        for name, x in reply[kind].items()
    )
    return [
        f"Stored the model {reply['name']}, version {reply['version']}.",
        *_aligned(("role", "tensor", "dtype", "shape"), tensors),
        *reply.get("notes", ()),
    ]


def _about_dataset(reply: Mapping[str, Any]) -> list[str]:
    if "columns" in reply:
        fields = ("name", "type", "blanks", "distinct")
        lines = _aligned(fields, ([one[field] for field in fields] for one in reply["columns"]))
    else:
        tensors = ((name, x["dtype"], x["shape"]) for name, x in reply["tensors"].items())
        lines = _aligned(("tensor", "dtype", "shape"), tensors)
    summary = f"Stored the dataset {reply['name']}, with {reply['rows']:,} rows."
    return [summary, *lines, *reply.get("notes", ())]


def push(
    remote: Remote,
    file: Path,
    name: str | None,
    promote: bool,
    target: str | None,
    ignore: list[str] | None,
    **reading: Any,
) -> Outcome:
    name, kind, query = (
        name or "-".join(file.stem.split()),
        file.suffix.lower(),
        {"promote": promote},
    )
    if kind in (".onnx", ".zip", ".json"):
        for flag in _given(target=target, ignore=ignore, **reading):
            raise Failure(f"--{flag} is for a table, and {file} is a model.")
        with packed(file) if kind == ".onnx" else file.open("rb") as body:
            path = ("models", name) if kind == ".json" else ("models", name, "onnx")
            reply = remote.call("PUT", *path, params=query, content=body)
        return reply, _about_model(reply)
    if ignore and target is None:
        raise Failure("--ignore is for the model that --target makes. Fix: add --target.")
    with file.open("rb") as body:
        dataset = remote.call("PUT", "datasets", name, params=_given(**reading), content=body)
    if target is None:
        return dataset, _about_dataset(dataset)
    fields = _given(dataset=name, target=target, ignore=ignore)
    model = remote.call("PUT", "models", name, "table", params=query, json=fields)
    return {"dataset": dataset, "model": model}, [
        *_about_dataset(dataset),
        "",
        *_about_model(model),
    ]


def _follow(remote: Remote, job_id: str) -> dict[str, Any]:
    job: dict[str, Any] = remote.call("GET", "jobs", job_id)
    with tqdm(total=job["total_steps"], unit=" steps", dynamic_ncols=True) as bar:
        while True:
            if job["history"]:
                bar.set_postfix_str(_printable(_scores(job["history"][-1])), refresh=False)
            bar.update(job["steps"] - bar.n)
            if job["state"] not in ("queued", "running"):
                return job
            time.sleep(_POLL_SECONDS)
            job = remote.call("GET", "jobs", job_id)


def train(
    remote: Remote,
    name: str,
    dataset: str | None,
    optimizer: str | None,
    learning_rate: float | None,
    options: str,
    **fields: Any,
) -> Outcome:
    others = _parsed(options, "--options")
    if not isinstance(others, dict):
        raise Failure("--options is not a JSON object.")
    if not others.keys() & {"data", "records"}:
        dataset = dataset or name
    chosen = _given(type=optimizer, learning_rate=learning_rate) or None
    request = _given(dataset=dataset, optimizer=chosen, **fields) | others | {"background": True}
    job_id = remote.call("POST", "models", name, "train", content=json.dumps(request))["job"]
    try:
        job = _follow(remote, job_id)
    except KeyboardInterrupt:
        job = remote.call("DELETE", "jobs", job_id)
    if job["state"] != "succeeded":
        raise Failure(job["error"]["detail"] if "error" in job else "the job was cancelled.")
    kept = job["history"][job.get("best_epoch", 0) - 1]
    role = "the default" if job["promoted"] else "not the default"
    return job, [f"Stored version {job['version']}, which is {role}: {_scores(kept)}."]


def predict(
    remote: Remote, name: str, request: str, version: str | None, sensitivities: bool
) -> Outcome:
    if request.lstrip().startswith(("{", "[")):
        fields = _parsed(request, "the request")
    else:
        text = sys.stdin.buffer.read() if request == "-" else Path(request).read_bytes()
        fields = _parsed(text, request)
    fields = fields if isinstance(fields, dict) else {"records": fields}
    fields |= _given(version=version, sensitivities=sensitivities or None)
    reply = remote.call("POST", "models", name, "predict", content=json.dumps(fields))
    return reply, []


def models(remote: Remote, name: str | None) -> Outcome:
    if name is None:
        found = list(remote.pages("models"))
        rows = [
            (one["name"], one["aliases"].get("default", ""), one["last_version"], one["updated_at"])
            for one in found
        ]
        return {"models": found}, _aligned(("name", "default", "latest", "updated"), rows)
    found = list(remote.pages("models", name, "versions"))
    rows = [
        (
            one["version"],
            ", ".join(one["aliases"]),
            one["origin"],
            _scores(one["training"]) if one["training"] else "",
        )
        for one in found
    ]
    return {"versions": found}, _aligned(("version", "aliases", "origin", "scores"), rows)


_COMMANDS: dict[str, Callable[..., Outcome]] = {
    command.__name__: command for command in (push, train, predict, models)
}


def run(command: str, options: dict[str, Any]) -> str | None:
    """Give the message to exit with, if it failed."""
    remote, as_json = Remote(options.pop("url"), options.pop("api_key")), options.pop("as_json")
    try:
        reply, lines = _COMMANDS[command](remote, **options)
    except (Failure, OSError) as error:
        return f"gradwire: {_printable(str(error))}"
    print(json.dumps(reply) if as_json or not lines else "\n".join(map(_printable, lines)))
    return None
