"""Fuzzes parsers with atheris: `python -m tests.fuzz.run TARGET ... -max_total_time=600`."""

import multiprocessing
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["gradwire", "gradwire_service"]):
    from tests.fuzz.targets import TARGETS


def fuzz(name, flags):
    function, seeds = TARGETS[name]
    corpus = tempfile.mkdtemp()
    for number, seed in enumerate(seeds()):
        Path(corpus, str(number)).write_bytes(seed)
        function(seed)
    atheris.Setup([sys.argv[0], corpus, "-max_len=2048", "-timeout=60", *flags], function)
    atheris.Fuzz()


flags = [word for word in sys.argv[1:] if word.startswith("-")]
for name in (word for word in sys.argv[1:] if word not in flags):
    # A run ends its process, and instrumenting again would take seconds.
    (child := multiprocessing.get_context("fork").Process(target=fuzz, args=(name, flags))).start()
    child.join()
    if child.exitcode:
        sys.exit(f"{name} failed")
