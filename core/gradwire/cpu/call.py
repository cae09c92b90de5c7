"""The native functions through which Python calls every compiled plan.

A call checks the arguments, makes the result arrays and finds scratch memory, all in about 0.1 µs.
"""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradwire.cpu import team
from gradwire.cpu.backend import ObjectCode
from gradwire.cpu.team_code import Yielding
from gradwire.dtypes import UINT8, Array
from gradwire.graph import Spec
from gradwire.lowering.schedule import ALIGNMENT
from gradwire.native import objects
from gradwire.native.builder import Function, Module, Variable
from gradwire.native.engine import Library, builtin, compile_module
from gradwire.native.target import host
from gradwire.native.values import I32, I64, POINTER, Value

# A plan's table holds these words, then for each input and output its dtype, bytes, rank and sizes.
_FIELDS = (
    *("entry", "team", "arena", "inputs", "bound", "outputs", "slow"),
    *("ndarray", "bytes", "new", "own"),
)
_KEPT_ARENA_BYTES = 256 << 20
_WORTH_ALIGNING_BYTES = 4096
_WRITEABLE_C_ARRAY = 0x0501
_NEW_FROM_DESCR, _SET_BASE_OBJECT = 94, 282  # Places in NumPy's C API table.


class _Emitter:
    def __init__(self, module: Module) -> None:
        self.function = function = objects.builtin_function(module)
        state, self.args, self.count = function.parameters
        self.state = objects.tuple_items(state)
        self.table = objects.array_data(objects.item(self.state, 0))
        self.cursor = Variable(self.table.offset(len(_FIELDS), I64))
        self.null = function.constant(POINTER, 0)

    def field(self, name: str, pointer: bool = False) -> Value:
        return self.table.offset(_FIELDS.index(name), I64).load(POINTER if pointer else I64)

    def next_spec(self) -> tuple[Value, Value, Value, Value]:
        at = self.cursor.get()
        rank, shape = at.offset(16).load(I64), at.offset(24)
        self.cursor.set(shape.offset(rank, I64))
        return at.load(POINTER), at.offset(8).load(I64), rank, shape

    def refuse_if(self, condition: Value) -> None:
        function = self.function
        with function.when(condition, rare=True):
            function.finish(objects.new_reference(function.symbol("_Py_NotImplementedStruct")))

    def stop_flag(self) -> Value:
        function, inputs = self.function, self.field("inputs")
        flag = Variable(function.table(b"\0"))
        with function.when(self.count.ne(inputs)):
            self.refuse_if(self.count.ne(inputs + 1))
            last = objects.item(self.args, inputs)
            self.refuse_if(objects.type_of(last).ne(function.symbol("PyByteArray_Type")))
            flag.set(function.call("PyByteArray_AsString", POINTER, last))
        return flag.get()

    def take_inputs(self, addresses: Value) -> None:
        function, inputs = self.function, self.field("inputs")
        with function.loop(inputs) as at:
            array = objects.item(self.args, at)
            dtype, _, rank, shape = self.next_spec()
            self.refuse_if(objects.type_of(array).ne(self.field("ndarray", True)))
            self.refuse_if(
                objects.array_dtype(array).ne(dtype)
                | objects.array_rank(array).ne(rank)
                | ~objects.array_is_contiguous(array)
            )
            with function.loop(rank) as axis:
                size = objects.array_shape(array).offset(axis, I64).load(I64)
                self.refuse_if(size.ne(shape.offset(axis, I64).load(I64)))
            addresses.offset(at, POINTER).store(objects.array_data(array))
        with function.loop(self.field("bound")) as at:
            array = objects.item(objects.tuple_items(objects.item(self.state, 1)), at)
            addresses.offset(inputs + at, POINTER).store(objects.array_data(array))

    def new_array(
        self, dtype: Value, rank: Value, shape: Value, data: Value, owned: Sequence[Value]
    ) -> Value:
        function = self.function
        flags = data.eq(self.null).choose(function.constant(I32, 0), _WRITEABLE_C_ARRAY)
        header = (self.field("ndarray", True), objects.new_reference(dtype), rank.to(I32), shape)
        array = function.call(
            self.field("new", True), POINTER, *header, self.null, data, flags, self.null
        )
        self.fail_if(array.eq(self.null), owned)
        return array

    def fail_if(self, condition: Value, owned: Sequence[Value]) -> None:
        with self.function.when(condition, rare=True):
            for thing in owned:
                self.function.run("Py_DecRef", thing)
            self.function.finish(self.function.call("PyErr_NoMemory", POINTER))

    def make_outputs(self, addresses: Value) -> Value:
        function = self.function
        results = function.call("PyTuple_New", POINTER, self.field("outputs"))
        self.fail_if(results.eq(self.null), [])
        with function.loop(self.field("outputs")) as at:
            dtype, size, rank, shape = self.next_spec()
            base, data = Variable(self.null), Variable(self.null)
            # Vectors that straddle cache lines take twice as long to store.
            with function.when(size >= _WORTH_ALIGNING_BYTES):
                padded = function.array(I64, 1)
                padded.store(size + ALIGNMENT)
                one = function.index(1)
                base.set(
                    self.new_array(self.field("bytes", True), one, padded, self.null, [results])
                )
                data.set(objects.array_data(base.get()).aligned(ALIGNMENT))
            array = self.new_array(dtype, rank, shape, data.get(), [results, base.get()])
            with function.when(base.get().ne(self.null)):
                function.call(self.field("own", True), I32, array, base.get())
            objects.tuple_items(results).offset(at, POINTER).store(array)
            addresses.offset(at, POINTER).store(objects.array_data(array))
        return results

    def emit(self) -> Function:
        function = self.function
        stop, given = self.stop_flag(), self.field("inputs") + self.field("bound")
        addresses = function.value(f"alloca ptr, {given + self.field('outputs')}", POINTER)
        self.take_inputs(addresses)
        results = self.make_outputs(addresses.offset(given, POINTER))

        # One arena is kept between calls. The GIL guards it; a second thread makes its own.
        kept = function.symbol(function.module.data(bytes(16), writable=True))
        arena, capacity = Variable(kept.load(POINTER)), Variable(kept.offset(8).load(I64))
        kept.store(function.constant(I64, 0, 2))
        with function.when(capacity.get() < self.field("arena"), rare=True):
            function.run("free", arena.get())
            arena.set(function.call("malloc", POINTER, self.field("arena")))
            capacity.set(self.field("arena"))
            self.fail_if(arena.get().eq(self.null), [results])
        with objects.gil_released(self.field("slow").ne(0)):
            given_to_plan = (
                addresses,
                arena.get().aligned(ALIGNMENT),
                stop,
                self.field("team", True),
            )
            status = function.call(self.field("entry", True), I32, *given_to_plan)
        with function.when(
            kept.load(POINTER).eq(self.null) & (capacity.get() <= _KEPT_ARENA_BYTES)
        ):
            kept.store(arena.get())
            kept.offset(8).store(capacity.get())
            arena.set(self.null)
        function.run("free", arena.get())

        with function.when(status.ne(0), rare=True):
            function.run("Py_DecRef", results)
            function.finish(objects.none(function))
        function.finish(results)
        return function


def _entry_and_team(library: Library, code: ObjectCode) -> list[int]:
    return [library.address("entry"), team.address() if code.shares else 0]


def _repeat(module: Module) -> Function:
    """`repeat(entry, arrays, strides, count, arena, stop_flag)` gives how many steps went well."""
    function = objects.builtin_function(module)
    entry, arrays, strides, count, arena, stop = (
        objects.item(function.parameters[1], n) for n in range(6)
    )
    yielding = Yielding(objects.array_data(entry).offset(2, I64).load(I64))
    entry, helpers = (objects.item(objects.array_data(entry), n) for n in range(2))
    count = objects.integer(count)
    width, strides = objects.array_shape(strides).load(I64), objects.array_data(strides)
    arena, stop = (
        objects.array_data(arena).aligned(ALIGNMENT),
        function.call("PyByteArray_AsString", POINTER, stop),
    )
    addresses, done = function.value(f"alloca ptr, {width}", POINTER), Variable(function.index(0))
    with function.loop(width) as at:
        addresses.offset(at, POINTER).store(
            objects.array_data(objects.item(objects.tuple_items(arrays), at))
        )
    with objects.gil_released(count > 0), function.forever() as loop:
        loop.exit_if(done.get().eq(count))
        loop.exit_if(function.call(entry, I32, addresses, arena, stop, helpers).ne(0))
        done.set(done.get() + 1)
        yielding.if_due()
        with function.loop(width) as at:
            address = addresses.offset(at, I64)
            address.store(address.load(I64) + strides.offset(at, I64).load(I64))
    function.finish(objects.new_integer(done.get()))
    return function


@functools.cache
def _library() -> Library:
    module = Module(host())
    module.define(_Emitter(module).emit(), "call")
    module.define(_repeat(module), "repeat")
    return Library(compile_module(module))


@functools.cache
def _numpy_functions() -> list[int]:
    from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

    open_capsule = ctypes.PYFUNCTYPE(
        ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p
    )
    table = open_capsule(("PyCapsule_GetPointer", ctypes.pythonapi))(
        _multiarray_umath._ARRAY_API, None
    )
    return [table[_NEW_FROM_DESCR], table[_SET_BASE_OBJECT]]


def load(
    code: ObjectCode,
    inputs: Sequence[Spec],
    bound: Sequence[Array],
    outputs: Sequence[Spec],
    releases_gil: bool,
) -> Callable[..., Any]:
    """Give `f(*inputs[, stop_flag])`, which returns a tuple of new arrays.

    It returns NotImplemented unless the inputs are contiguous arrays of just these specs, and
    None after a fault or a stop. `bound` arrays follow the inputs on every call.
    """
    library = Library(code.code)
    words = [
        *_entry_and_team(library, code),
        code.arena_bytes + ALIGNMENT,
        len(inputs),
        len(bound),
        len(outputs),
    ]
    words += [releases_gil, id(np.ndarray), id(UINT8), *_numpy_functions()]
    for shape, dtype in (*inputs, *outputs):
        words += [id(np.dtype(dtype.name)), math.prod(shape) * dtype.itemsize, len(shape), *shape]
    return builtin(_library(), "call", np.array(words, np.int64), tuple(bound), library)


class Loop:
    """Runs a plan that changes its state in place, once for each row of some stacks."""

    def __init__(self, code: ObjectCode, bound: Sequence[Array]) -> None:
        library = Library(code.code)
        self._bound, self._arena_bytes = bound, code.arena_bytes + ALIGNMENT
        self._entry = _entry_and_team(library, code)
        self._repeat = builtin(_library(), "repeat", library)

    def __call__(
        self,
        state: Sequence[Array],
        stacks: Sequence[Array],
        fixed: Sequence[Array],
        outputs: Sequence[Array],
        stop: bytearray | None,
    ) -> int:
        """Give the number of steps that went well."""
        arrays, count = (*state, *stacks, *fixed, *self._bound, *outputs), len(stacks[0])
        assert all(x.flags.c_contiguous for x in (*state, *stacks))
        strides = [0] * len(state) + [x.nbytes // count for x in stacks]
        strides += [0] * (len(fixed) + len(self._bound)) + [y.nbytes // count for y in outputs]
        arena = np.empty(self._arena_bytes, UINT8)
        entry = np.array([*self._entry, team.yields()], np.int64)
        done: int = self._repeat(
            entry, arrays, np.array(strides), count, arena, stop or bytearray(1)
        )
        return done
