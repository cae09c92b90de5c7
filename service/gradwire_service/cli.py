"""The `gradwire` command."""

import argparse
import sys
from collections.abc import Sequence

from pydantic import ValidationError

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
    add_commands(commands)
    return parser


def _explain(error: ValidationError) -> str:
    """Leave out the values, since one of them is the key."""
    return "; ".join(
        "".join(f"{_flag(str(name))}: " for name in problem["loc"][:1])
        + problem["msg"].removeprefix("Value error, ")
        for problem in error.errors()
    )


def main(argv: Sequence[str] | None = None) -> None:
    options = vars(_parser().parse_args(argv))
    if (command := options.pop("command")) != "serve":
        from gradwire_service.client.commands import run  # The supervisor stays small.

        sys.exit(run(command, options))
    try:
        Supervisor(devices.fitted(Settings(**options))).run()
    except ValidationError as error:
        sys.exit(f"gradwire: {_explain(error)}.")
    except StartError as error:
        sys.exit(f"gradwire: {error}.")
