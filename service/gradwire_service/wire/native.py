"""Compiles the native scanner, readers and writer, each when a process first needs it."""

import functools
from collections.abc import Callable
from typing import Any

from gradwire.native.builder import Function, Module
from gradwire.native.engine import Library, builtin, compile_module
from gradwire.native.target import Target, host
from gradwire.native.values import F32, F64, I64
from gradwire_service.wire.number_reader import read_function
from gradwire_service.wire.number_writer import write_function
from gradwire_service.wire.scanner import scan_function


class Codec:
    def __init__(self, target: Target) -> None:
        self._target = target
        self.scan = self._compiled(scan_function)
        self.read_float32 = self._compiled(lambda module: read_function(module, F32))
        self.write_float32 = self._compiled(write_function)

    @functools.cached_property
    def read_float64(self) -> Callable[..., int]:
        return self._compiled(lambda module: read_function(module, F64))

    @functools.cached_property
    def read_int64(self) -> Callable[..., int]:
        return self._compiled(lambda module: read_function(module, I64))

    def _compiled(self, emit: Callable[[Module], Function]) -> Callable[..., Any]:
        module = Module(self._target)
        name = module.define(emit(module), "entry")
        return builtin(Library(compile_module(module)), name)


@functools.cache
def codec() -> Codec:
    return Codec(host())
