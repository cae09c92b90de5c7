"""The `gradwire` command."""

import argparse
import sqlite3
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from gradwire.errors import GradwireError
from gradwire_service import VERSION
from gradwire_service.client.arguments import add_commands
from gradwire_service.pool import devices
from gradwire_service.pool.supervisor import StartError, Supervisor
from gradwire_service.settings import Settings


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _add_settings(command: argparse.ArgumentParser, names: Iterable[str]) -> None:
    for name in names:
        field = Settings.model_fields[name]
        shown = field.default is not None and field.default_factory is None
        text = f"{field.description}{f' (default: {field.default})' if shown else ''}"
        command.add_argument(_flag(name), metavar="VALUE", default=argparse.SUPPRESS, help=text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gradwire", description="Serve tensors and gradients.")
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(dest="command", required=True)
    serve = commands.add_parser(
        "serve",
        help="run the server",
        epilog="Each option is also an environment variable: GRADWIRE_PORT and so on.",
    )
    _add_settings(serve, Settings.model_fields)
    backup = commands.add_parser("backup", help="copy a data directory or a cluster, even in use")
    backup.add_argument("destination", type=Path, help="a new or empty folder")
    copy = commands.add_parser("copy-to-cluster", help="copy a data directory into a new cluster")
    for command in (backup, copy):
        _add_settings(command, ("data_dir", "database_url", "storage_url"))
    add_commands(commands)
    return parser


def _explain(error: ValidationError) -> str:
    """Leave out the values, since one of them is the key."""
    return "; ".join(
        "".join(f"{_flag(str(name))}: " for name in problem["loc"][:1])
        + problem["msg"].removeprefix("Value error, ")
        for problem in error.errors()
    )


def _copy(destination: Path | None = None, **options: Any) -> None:
    """Copy the stores to `destination`, or else the data directory to the cluster."""
    from gradwire_service.store import backup

    if destination and options.keys() == {"data_dir"}:  # The flag outranks a cluster's variables.
        options |= {"database_url": None, "storage_url": None}
    settings = Settings(**options, host="127.0.0.1")  # It serves nobody, and so needs no key.
    if not (destination or settings.database_url):
        sys.exit("gradwire: name the cluster with --database-url and --storage-url.")
    try:
        count = (
            backup.back_up(settings, destination)
            if destination
            else backup.copy_to_cluster(settings)
        )
    except (GradwireError, OSError, sqlite3.Error) as error:
        sys.exit(f"gradwire: {getattr(error, 'cause', error)}")
    print(f"Copied the catalogue and {count} files to {destination or 'the cluster'}.")


def main(argv: Sequence[str] | None = None) -> None:
    options = vars(_parser().parse_args(argv))
    try:
        if (command := options.pop("command")) == "serve":
            return Supervisor(devices.fitted(Settings(**options))).run()
        if command in ("backup", "copy-to-cluster"):
            return _copy(**options)
    except ValidationError as error:
        sys.exit(f"gradwire: {_explain(error)}.")
    except StartError as error:
        sys.exit(f"gradwire: {error}.")
    from gradwire_service.client.commands import run  # The supervisor stays small.

    sys.exit(run(command, options))
