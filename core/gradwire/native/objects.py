"""Reads CPython's and NumPy's objects from native code, by the layouts of their C interfaces."""

from collections.abc import Iterator
from contextlib import contextmanager

from gradwire.native.builder import Function, Module, Variable
from gradwire.native.values import I32, I64, POINTER, Value

_HEADER = object.__basicsize__


def builtin_function(module: Module) -> Function:
    """Start a function for `engine.builtin`. Its parameters are self, args and their count."""
    return Function(module, [POINTER, POINTER, I64], POINTER)


def item(pointers: Value, index: Value | int) -> Value:
    return pointers.offset(index, POINTER).load(POINTER)


def tuple_items(sequence: Value) -> Value:
    return sequence.offset(tuple.__basicsize__)


def type_of(thing: Value) -> Value:
    return thing.offset(_HEADER - 8).load(POINTER)


def bytes_data(content: Value) -> Value:
    return content.offset(bytes.__basicsize__ - 1)


def array_data(array: Value) -> Value:
    return array.offset(_HEADER).load(POINTER)


def array_rank(array: Value) -> Value:
    return array.offset(_HEADER + 8).load(I32).to(I64)


def array_shape(array: Value) -> Value:
    return array.offset(_HEADER + 16).load(POINTER)


def array_dtype(array: Value) -> Value:
    return array.offset(_HEADER + 40).load(POINTER)


def array_is_contiguous(array: Value) -> Value:
    return (array.offset(_HEADER + 48).load(I32) & 1).ne(0)


def integer(thing: Value) -> Value:
    return thing.function.call("PyLong_AsSsize_t", I64, thing)


def new_integer(number: Value) -> Value:
    return number.function.call("PyLong_FromSsize_t", POINTER, number)


def new_reference(thing: Value) -> Value:
    thing.function.run("Py_IncRef", thing)
    return thing


def none(function: Function) -> Value:
    return new_reference(function.symbol("_Py_NoneStruct"))


@contextmanager
def gil_released(condition: Value) -> Iterator[None]:
    """Let other threads run, if `condition` holds. The block must not return."""
    function = condition.function
    state = Variable(function.constant(POINTER, 0))
    with function.when(condition):
        state.set(function.call("PyEval_SaveThread", POINTER))
    yield
    with function.when(condition):
        function.run("PyEval_RestoreThread", state.get())
