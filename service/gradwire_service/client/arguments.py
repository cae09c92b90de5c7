"""The client commands' flags. `gradwire serve` imports this too, so it imports nothing large."""

import argparse
import os
from pathlib import Path
from typing import Any


def _fraction_or_name(text: str) -> float | str:
    return float(text) if text.startswith(("0.", ".")) else text


def add_commands(commands: "argparse._SubParsersAction[Any]") -> None:
    def add(name: str, summary: str) -> Any:
        """Give the function that adds a flag to the new command."""
        flag = commands.add_parser(name, help=summary, description=summary).add_argument
        url = os.environ.get("GRADWIRE_URL") or "http://127.0.0.1:8000"
        flag("--url", default=url, help="the server (GRADWIRE_URL; now %(default)s)")
        flag("--api-key", default=os.environ.get("GRADWIRE_API_KEY"), help="(GRADWIRE_API_KEY)")
        flag("--json", dest="as_json", action="store_true", help="print the reply as it is")
        return flag

    no_promote = {"dest": "promote", "action": "store_false", "help": "leave the default version"}
    flag = add("push", "upload a model or a dataset")
    flag("file", type=Path, help=".onnx, .zip or .json is a model; anything else is a dataset")
    flag("--name", help="by default, the file's")
    flag("--no-promote", **no_promote)
    flag("--target", help="also make a model of that name, which predicts this column")
    flag("--ignore", action="append", metavar="COLUMN", help="leave it out of that model")
    flag("--text", action="append", metavar="COLUMN", help="read it as text")
    flag("--encoding", help="of a CSV that is not UTF-8")
    flag("--decimal", choices=["point", "comma"], help="a CSV's decimal mark")
    flag("--header", type=int, metavar="ROW", help="a CSV's header row, from 1")

    flag = add("train", "train a model, and show its progress")
    flag("name")
    flag("--dataset", help="by default, the one with the model's name")
    flag("--epochs", type=int, default=20, help="(default: %(default)s)")
    flag("--batch-size", type=int, default=32, help="(default: %(default)s)")
    flag("--optimizer", help="sgd, adam (the default), adamw or rmsprop")
    flag("--learning-rate", type=float)
    flag("--validation", type=_fraction_or_name, help="a fraction to hold out, or a dataset")
    flag("--loss", help="a program; by default the model's")
    flag("--no-promote", **no_promote)
    flag("--options", default="{}", metavar="JSON", help="any other fields of the request")

    flag = add("predict", "run a model")
    flag("name")
    flag("request", help="a request or a list of records: as JSON, in a file, or - for stdin")
    flag("--version", help="a number or an alias")
    flag("--sensitivities", action="store_true", help="add each record's slopes by column")

    flag = add("models", "list the models, or one model's versions")
    flag("name", nargs="?")
