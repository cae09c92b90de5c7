"""Runs the `main` of the module that a child process is started for."""

import gc
import importlib
import sys

if __name__ == "__main__":
    gc.disable()  # Imports make little garbage, and looking for it takes a tenth of their time.
    module = importlib.import_module(sys.argv[1])
    gc.freeze()
    gc.enable()
    module.main()
