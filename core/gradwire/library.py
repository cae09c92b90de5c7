"""Ops and transforms on NumPy arrays: at once, or compiled with `jit`."""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple

import numpy as np

from gradwire.backends import open_backend
from gradwire.cpu.team import use_cores
from gradwire.dtypes import FLOAT64, Array, as_dtype
from gradwire.errors import ArgumentError, Origin, brief
from gradwire.graph import Graph, Spec, Tensor, is_tracing, located, tracing, variable
from gradwire.ops.arguments import ValueNeeded, checked, checked_tensor
from gradwire.planning.backend import Backend
from gradwire.planning.cache import Cache
from gradwire.planning.on_cpu import CPU
from gradwire.planning.plan import Plan
from gradwire.primitives.operands import WEAK
from gradwire.registry import OPS
from gradwire.transforms.functions import TRANSFORMS
from gradwire.transforms.trees import is_numbers, leaves, refill, tree_map

Function = Callable[..., Any]
PLANS_PER_FUNCTION = 64


class _Traced(NamedTuple):
    plan: Plan
    result: Any  # The tree that the function returned.

    def rebuild(self, outputs: tuple[Array, ...]) -> Any:
        return outputs[0] if isinstance(self.result, Tensor) else refill(self.result, outputs)


def _split(value: Any, arrays: list[Array], traces_floats: bool) -> Any:
    """Collect the arrays in `value`, and describe all else about it that a trace depends on."""
    kind = type(value)
    if isinstance(value, np.ndarray | np.generic):
        arrays.append(np.asarray(value, None if value.dtype.isnative else value.dtype.name))
        return value.shape, value.dtype
    if kind is float and traces_floats:
        arrays.append(np.array(value))
        return kind
    if isinstance(value, tuple | list):
        inner = traces_floats and not is_numbers(value)
        return kind, *[_split(item, arrays, inner) for item in value]
    if isinstance(value, dict):
        return dict, *[(key, _split(item, arrays, traces_floats)) for key, item in value.items()]
    if isinstance(value, Hashable) and not isinstance(value, float | complex | Tensor):
        return kind, value
    if isinstance(value, float | complex | slice):
        return kind, repr(value)  # Equality would confuse 0.0 with -0.0.
    raise ArgumentError(
        f"cannot trace {brief(value)}", "pass arrays, numbers, lists, tuples or dicts"
    )


def _trace(
    f: Function, args: Any, kwargs: Any, traces_floats: bool, backend: Backend = CPU
) -> _Traced:
    inputs: list[Tensor] = []

    def stand_in(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            inputs.append(variable(Spec(value.shape, as_dtype(value.dtype))))
            return inputs[-1]
        if type(value) is float and traces_floats:
            inputs.append(variable(Spec((), FLOAT64)))
            return WEAK(inputs[-1])
        return value

    with tracing():
        args, kwargs = tree_map(stand_in, (args, kwargs))
        result = tree_map(checked_tensor, f(*args, **kwargs))
    return _Traced(Plan(Graph(inputs, leaves(result)), backend=backend), result)


def _run_once(f: Function, args: Any, kwargs: Any) -> Any:
    """Trace afresh, since a caller's function may read values that have changed."""
    if is_tracing():
        return f(*args, **kwargs)
    arrays: list[Array] = []
    for leaf in leaves((args, kwargs)):
        if isinstance(leaf, np.ndarray | np.generic):
            _split(leaf, arrays, False)
    traced = _trace(f, args, kwargs, False)
    return traced.rebuild(traced.plan.run(arrays))


def _cached(
    f: Function, compiles: bool, backend: Backend = CPU
) -> Callable[[Any, Any], tuple[_Traced, list[Array]]]:
    plans = Cache[_Traced](PLANS_PER_FUNCTION)

    def find(args: Any, kwargs: Any) -> tuple[_Traced, list[Array]]:
        arrays: list[Array] = []
        key = _split(args, arrays, compiles), _split(kwargs, arrays, compiles) if kwargs else None
        traced = plans.get(key)
        if traced is None:
            traced = _trace(f, args, kwargs, compiles, backend)
            if compiles:
                traced.plan.compile()
            plans.put(key, traced)
        return traced, arrays

    return find


def jit(f: Function, backend: Literal["cpu", "gpu"] = "cpu") -> Function:
    """Compile `f` at its first call for each set of shapes and dtypes.

    Arrays and Python floats are inputs. Other arguments, and whatever `f` reads from outside,
    are fixed when it is traced. On either backend, arguments and results are NumPy arrays.
    """
    find = _cached(f, compiles=True, backend=open_backend(backend))
    # The latest plan whose arguments were all arrays. It checks them itself, in native code.
    latest: tuple[Function, bool, _Traced] | None = None

    @functools.wraps(f)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        nonlocal latest
        if is_tracing():
            return f(*args, **kwargs)
        if latest and not kwargs:
            native, is_single, traced = latest
            outputs = native(*args)
            if type(outputs) is tuple:
                return outputs[0] if is_single else traced.rebuild(outputs)
        traced, arrays = find(args, kwargs)
        if traced.plan.native and not kwargs and all(type(x) is np.ndarray for x in args):
            latest = (traced.plan.native, isinstance(traced.result, Tensor), traced)
        return traced.rebuild(traced.plan.run(arrays))

    return compiled


def _public_op(op: Function) -> Function:
    """Give `op` as users call it: on arrays it runs at once, and in a trace it adds nodes."""

    def build(*args: Any, **kwargs: Any) -> Any:
        with located(Origin(None, op.__name__)):
            return checked(op)(*args, **kwargs)

    find = _cached(build, compiles=False)

    @functools.wraps(op)
    def function(*args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return build(*args, **kwargs)
        try:
            traced, arrays = find(args, kwargs)
        except ValueNeeded:  # A NumPy integer stands for a size.
            args, kwargs = tree_map(_plain_integer, (args, kwargs))
            traced, arrays = find(args, kwargs)
        return traced.rebuild(traced.plan.run(arrays))

    return function


def _plain_integer(value: Any) -> Any:
    is_integer = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "iu"
    return int(value) if is_integer and not value.shape else value


def _on_arrays(f: Function) -> Function:
    return lambda *args, **kwargs: _run_once(f, args, kwargs)


def _public_transform(transform: Function) -> Function:
    if "primals" in inspect.signature(transform).parameters:  # It gives values, not a function.
        return functools.wraps(transform)(_on_arrays(transform))
    return functools.wraps(transform)(
        lambda *args, **kwargs: _on_arrays(transform(*args, **kwargs))
    )


PUBLIC: dict[str, Function] = {
    "jit": jit,
    "use_cores": use_cores,
    **{name: _public_op(function) for name, function in OPS.items()},
    **{name: _public_transform(function) for name, function in TRANSFORMS.items()},
}
