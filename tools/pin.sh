#!/usr/bin/env bash
# Rewrites constraints.txt. Versions already there are kept; pass --upgrade to move them. Needs uv.
set -euo pipefail
cd "$(dirname "$0")/.."
uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
  --extra gpu --extra test --extra lint --output-file constraints.txt pyproject.toml "$@"
