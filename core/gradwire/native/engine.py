"""Compiles a module to object code, and loads it, perhaps in another process."""

import ctypes
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from gradwire.native.builder import Module
from gradwire.native.target import Target, host


@functools.cache
def _llvm() -> Any:
    from llvmlite import binding  # A process that only interprets need not load LLVM.

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


def _machine(target: Target) -> Any:
    if target.triple != host().triple:  # The others take 12 MB.
        _llvm().initialize_all_targets()
        _llvm().initialize_all_asmprinters()
    family = _llvm().Target.from_triple(target.triple)
    return family.create_target_machine(target.cpu, target.features, opt=2, jit=True)


def compile_module(module: Module) -> bytes:
    llvm = _llvm()
    with (
        llvm.create_context() as context,  # Types and constants live as long as their context.
        _machine(module.target) as machine,
        llvm.parse_assembly(str(module), context) as parsed,
        llvm.PipelineTuningOptions(speed_level=2) as options,
    ):
        parsed.triple, parsed.data_layout = module.target.triple, str(machine.target_data)
        parsed.verify()
        # The builder's callers vectorise and unroll for themselves.
        options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
        with llvm.PassBuilder(machine, options) as builder:
            passes = builder.getModulePassManager()
            passes.run(parsed, builder)
            # Closing a pass manager reaches the wrong base class, and would leak it.
            llvm.newpassmanagers.NewPassManager._dispose(passes)
            passes.detach()
        code: bytes = machine.emit_object(parsed)
        return code


class Library:
    """Loaded object code, which is freed with the last reference to it."""

    _loading = threading.Lock()

    def __init__(self, code: bytes) -> None:
        llvm = _llvm()
        with self._loading:
            engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(host()))
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
        self._engine = engine
        weakref.finalize(self, engine.close).atexit = False

    def address(self, name: str) -> int:
        address: int = self._engine.get_function_address(name)
        return address


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_METH_FASTCALL = 0x80
_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


def builtin(library: Library, name: str, *state: object) -> Callable[..., Any]:
    """Wrap `name(self, args, count)` as a Python builtin, a tenth as dear to call as ctypes.

    `self` is a tuple that starts with `state`.
    """
    definition = _MethodDefinition(b"native", library.address(name), _METH_FASTCALL, None)
    function: Callable[..., Any] = _new_builtin(
        ctypes.addressof(definition), (*state, library, definition), None
    )
    return function
