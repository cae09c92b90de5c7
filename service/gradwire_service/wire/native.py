"""Compiles the native scanner, reader and writer, once a process."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from gradwire.native.builder import Module
from gradwire.native.engine import Library, builtin, compile_module
from gradwire.native.target import Target, host
from gradwire.native.values import F32, F64, I64
from gradwire_service.wire.number_reader import read_function
from gradwire_service.wire.number_writer import write_function
from gradwire_service.wire.scanner import scan_function


class Codec(NamedTuple):
    scan: Callable[..., Any]
    read_float32: Callable[..., int]
    read_float64: Callable[..., int]
    read_int64: Callable[..., int]
    write_float32: Callable[..., int]


def build(target: Target) -> Codec:
    module = Module(target)
    readers = [read_function(module, type) for type in (F32, F64, I64)]
    functions = (scan_function(module), *readers, write_function(module))
    names = list(map(module.define, functions, Codec._fields))
    library = Library(compile_module(module))
    return Codec(*(builtin(library, name) for name in names))


@functools.cache
def codec() -> Codec:
    return build(host())
