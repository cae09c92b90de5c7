"""Prints every table of docs/performance.md, and draws its chart: `python -m benchmarks`."""

import subprocess
import sys

# Each has a process of its own, since it pins itself to its cores.
for name, *options in (
    ["serving", "--chart", "docs/serving.png"],
    ["start"],
    ["routes"],
    ["scaling"],
    ["programs"],
    ["training"],
    ["cores"],
    ["ops"],
):
    print(f"\n## {name}\n", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *options], check=True)
