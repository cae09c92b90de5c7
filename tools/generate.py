"""Writes the files that are derived from the source: `make generate`."""

import itertools
import json
from pathlib import Path

from gradwire.ops.reference import describe_ops
from gradwire_service.api.app import create_api
from gradwire_service.settings import Settings

ROOT = Path(__file__).parents[1]
NOTICE = "<!-- Made by `make generate` from the declarations in the source. -->\n"


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")


def op_reference() -> str:
    lines = [NOTICE, "# Ops\n"]
    lines += ["Each works in programs and as `gw.<name>`. [Programs](programs.md) has their rules."]
    for family, ops in itertools.groupby(describe_ops(), lambda one: one.family):
        lines += [f"\n## {family}\n", "| op | gives |", "| --- | --- |"]
        lines += [f"| `{one.signature}` | {_cell(one.description)} |" for one in ops]
    return "\n".join(lines) + "\n"


def settings_reference() -> str:
    lines = [NOTICE, "# Settings\n"]
    lines += ["Each is a flag of `gradwire serve` and an environment variable: `--max-rank` is"]
    lines += ["`GRADWIRE_MAX_RANK`. The flag wins. `GET /v1/info` shows the limits in force.\n"]
    lines += ["| flag | default | sets |", "| --- | --- | --- |"]
    for name, field in Settings.model_fields.items():
        default = "" if field.default_factory or field.default is None else f"`{field.default}`"
        lines += [f"| `--{name.replace('_', '-')}` | {default} | {field.description} |"]
    return "\n".join(lines) + "\n"


def generated_files() -> dict[Path, str]:
    return {
        ROOT / "openapi/openapi.json": json.dumps(create_api().openapi(), indent=2) + "\n",
        ROOT / "docs/ops.md": op_reference(),
        ROOT / "docs/settings.md": settings_reference(),
    }


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text)
