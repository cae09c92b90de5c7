"""The helper threads of a process, which take parts of a large call's loops.

A plan offers a loop to the team if it takes some 30 µs or more. The caller's thread starts on it
at once and never waits for a helper to arrive. Which thread does a part changes no result. One
call has the team at a time; any other runs on its own thread.

Two functions decide how many threads take part. Both are cheap, and start and compile nothing:

- `use_cores(count)` sets the most, the caller's own thread included.
- `give_way_to(busy, own)` names float64 numbers, perhaps in memory that other processes write,
  which count the cores that others need now. Native code adds them up before each loop that it
  offers, and takes that many cores less. A helper adds them up again between parts, and leaves if
  it must.
"""

import ctypes
import functools
import os

import numpy as np

from gradwire.cores import usable_cores
from gradwire.cpu import team_code
from gradwire.cpu.team_code import FIELDS, MOST_THREADS, SETTINGS, STATE_WORDS
from gradwire.dtypes import FLOAT64, INT64, Array
from gradwire.errors import ArgumentError, brief
from gradwire.lowering.schedule import aligned_copy
from gradwire.native.engine import Library, compile_module
from gradwire.native.target import host

_state = aligned_copy(np.zeros(STATE_WORDS, INT64))


def _keep_for_ever(thing: object) -> None:
    """Helpers may still be awake while the interpreter frees its modules."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def _set(**fields: int) -> None:
    for name, number in fields.items():
        _state[FIELDS.index(name)] = number


def use_cores(count: int | None = None) -> None:
    """Let one compiled call use up to `count` cores. None stands for all of the process's."""
    if count is not None and not (isinstance(count, int | np.integer) and count >= 1):
        raise ArgumentError(f"count is {brief(count)}", "give a whole number from 1 up, or None")
    _set(cores=min(count or usable_cores(), MOST_THREADS))


def give_way_to(busy: Array, own: int = -1) -> None:
    """`busy` has one axis and any stride. Its entry `own`, this process's, is not counted."""
    assert (busy.ndim, busy.dtype) == (1, FLOAT64)
    source = np.array([busy.ctypes.data, len(busy), busy.strides[0], own], INT64)
    _keep_for_ever((busy, source))
    _set(others=source.ctypes.data)


def yield_often(wanted: bool) -> None:
    """For background work: Linux lets even an idle-class thread keep a core until the next tick.

    Large products take up to an eighth longer meanwhile, since they go in smaller pieces.
    """
    _set(yields=wanted)


def yields() -> int:
    return int(_state[FIELDS.index("yields")])


@functools.cache
def _library() -> Library:
    library = Library(compile_module(team_code.module(host())))
    _keep_for_ever((library, _state))
    # A child has none of its parent's threads.
    os.register_at_fork(after_in_child=functools.partial(_state[len(SETTINGS) :].fill, 0))
    return library


def address() -> int:
    """Give the `team` argument of a plan's entry. No thread starts until a call needs it."""
    if not _state[FIELDS.index("cores")]:
        use_cores()
    _set(share=_library().address("share"))
    return _state.ctypes.data
