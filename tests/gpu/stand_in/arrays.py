"""Device arrays, held in NumPy's. They offer only what the installed CuPy does."""

import functools
import inspect
from types import SimpleNamespace

import cupy
import cupyx
import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tests.gpu.stand_in.card import CARD

REAL = dict(vars(cupy))  # As it is before anything is replaced.


def _taken(value):
    if isinstance(value, list | tuple):
        return type(value)(map(_taken, value))
    if isinstance(value, np.ndarray):
        raise TypeError("a NumPy array was passed where a CuPy array is needed")
    return value.held if isinstance(value, DeviceArray) else value


def _given(value):
    if isinstance(value, list | tuple):
        return tuple(map(_given, value))
    return DeviceArray(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def _flushed(x):
    """CuPy compiles its kernels with -ftz=true."""
    if getattr(x, "dtype", None) != np.float32:
        return x
    return np.where(abs(x) < np.finfo("float32").tiny, np.copysign(np.float32(0), x), x)


def on_card(function, real=None):
    """Run a NumPy function in the place of CuPy's `real`, which must accept the same call."""

    def call(*args, **kwargs):
        CARD.stream.synchronize()  # Work on one stream runs in order.
        args, kwargs = _taken(args), {key: _taken(value) for key, value in kwargs.items()}
        if inspect.isfunction(real):
            inspect.signature(real).bind(*args, **kwargs)
        if isinstance(real, REAL["ufunc"]):
            dtype, loops = np.result_type(*args), {loop[0] for loop in real.types} - set("EV")
            assert any(np.can_cast(dtype, loop) for loop in loops), f"{real} of {dtype}"
            if not kwargs:
                return _given(_flushed(function(*map(_flushed, args))))
        return _given(function(*args, **kwargs))

    return call


class DeviceArray(NDArrayOperatorsMixin):
    def __init__(self, held):
        self.held, self.shape, self.dtype = held, held.shape, held.dtype
        self.ndim, self.size, self.strides = held.ndim, held.size, held.strides
        self.flags = SimpleNamespace(c_contiguous=held.flags.c_contiguous)
        self.data = SimpleNamespace(ptr=held.ctypes.data if held.size else 0)
        CARD.memory.add(self._root)

    @property
    def _root(self):
        return self.held.base if isinstance(self.held.base, np.ndarray) else self.held

    base = _root

    def __getattr__(self, name):
        getattr(REAL["ndarray"], name)
        found = getattr(self.held, name)
        return on_card(found) if callable(found) else _given(found)

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        assert method == "__call__"
        return on_card(ufunc, REAL[ufunc.__name__])(*args, **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        is_linalg = function.__module__ == "numpy.linalg"
        real = (vars(cupy.linalg) if is_linalg else REAL)[function.__name__]
        return on_card(quiet(function) if is_linalg else function, real)(*args, **kwargs)

    def __getitem__(self, key):
        return on_card(self.held.__getitem__)((*key, ...) if key == () else key)

    def __setitem__(self, key, value):
        on_card(self.held.__setitem__)(key, value)

    def __len__(self):
        return len(self.held)

    def __bool__(self):
        return bool(self.get())

    def get(self):
        CARD.stream.synchronize()
        CARD.counts["fetched"] += self.held.nbytes
        return self.held.copy()

    def set(self, array):
        assert isinstance(array, np.ndarray)
        assert (array.shape, array.dtype) == (self.shape, self.dtype)
        CARD.counts["sent"] += array.nbytes
        CARD.stream.put(functools.partial(self.held.__setitem__, ..., array.copy()))


def quiet(routine):
    """Unless it is told to raise, CuPy gives plausible numbers when a factorisation fails."""

    def call(a):
        try:
            return routine(a)
        except np.linalg.LinAlgError:
            if cupyx.geterr()["linalg"] == "raise":
                raise
            return np.ones_like(a)

    return call


def empty(shape, dtype):
    size = int(np.prod(shape)) * dtype.itemsize
    CARD.reserve(size)
    memory = np.empty(size, np.uint8)
    memory[: 4 << 20] = 0xFF
    return DeviceArray(memory.view(dtype).reshape(shape))
