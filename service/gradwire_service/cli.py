"""The `gradwire` command."""

import argparse
import os
import sqlite3
import sys
from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from gradwire.errors import GradwireError
from gradwire_service import VERSION
from gradwire_service.client.arguments import add_commands
from gradwire_service.pool import devices
from gradwire_service.pool.supervisor import StartError, Supervisor
from gradwire_service.settings import Settings


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gradwire", description="Serve tensors and gradients.")
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(dest="command", required=True)
    serve = commands.add_parser(
        "serve",
        help="run the server",
        epilog="Each option is also an environment variable: GRADWIRE_PORT and so on.",
        argument_default=argparse.SUPPRESS,
    )
    for name, field in Settings.model_fields.items():
        shown = field.default is not None and field.default_factory is None
        default = f" (default: {field.default})" if shown else ""
        serve.add_argument(_flag(name), metavar="VALUE", help=f"{field.description}{default}")
    backup = commands.add_parser("backup", help="copy a data directory, even one in use")
    backup.add_argument("destination", type=Path, help="a new or empty folder")
    data_dir = os.environ.get("GRADWIRE_DATA_DIR") or Settings.model_fields["data_dir"].default
    backup.add_argument("--data-dir", type=Path, default=data_dir, help="(now %(default)s)")
    add_commands(commands)
    return parser


def _explain(error: ValidationError) -> str:
    """Leave out the values, since one of them is the key."""
    return "; ".join(
        "".join(f"{_flag(str(name))}: " for name in problem["loc"][:1])
        + problem["msg"].removeprefix("Value error, ")
        for problem in error.errors()
    )


def _back_up(data_dir: Path, destination: Path) -> None:
    from gradwire_service.store.backup import back_up

    try:
        print(f"Copied the catalogue and {back_up(data_dir, destination)} files to {destination}.")
    except (GradwireError, OSError, sqlite3.Error) as error:
        sys.exit(f"gradwire: {error}")


def main(argv: Sequence[str] | None = None) -> None:
    options = vars(_parser().parse_args(argv))
    if (command := options.pop("command")) == "backup":
        return _back_up(**options)
    if command != "serve":
        from gradwire_service.client.commands import run  # The supervisor stays small.

        sys.exit(run(command, options))
    try:
        Supervisor(devices.fitted(Settings(**options))).run()
    except ValidationError as error:
        sys.exit(f"gradwire: {_explain(error)}.")
    except StartError as error:
        sys.exit(f"gradwire: {error}.")
