"""Fuzzes one parser with atheris: `python -m tests.fuzz.run TARGET -max_total_time=600`."""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["gradwire", "gradwire_service"]):
    from tests.fuzz.targets import TARGETS

function, seeds = TARGETS[sys.argv[1]]
corpus = tempfile.mkdtemp()
for number, seed in enumerate(seeds()):
    Path(corpus, str(number)).write_bytes(seed)
    function(seed)
atheris.Setup([sys.argv[0], corpus, "-max_len=2048", "-timeout=60", *sys.argv[2:]], function)
atheris.Fuzz()
