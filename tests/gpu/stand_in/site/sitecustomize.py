"""With this folder on PYTHONPATH, every process of a server has the stand-in."""

from tests.gpu.stand_in import install

install()
