"""The GPU backend, on CuPy. Nothing imports it until a GPU is asked for."""
