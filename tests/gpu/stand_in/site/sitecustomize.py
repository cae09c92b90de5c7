"""With this folder on PYTHONPATH, each of a server's child processes has the stand-in."""

import sys

if "-m" in sys.orig_argv:
    from tests.gpu.stand_in import install

    install()
