"""The transforms as callers use them: from a function to a function."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from gradwire.dtypes import is_inexact
from gradwire.errors import ArgumentError, DerivativeError, ShapeError, brief
from gradwire.graph import Tensor, variable
from gradwire.ops.arguments import checked_tensor
from gradwire.primitives.elementwise import MARK, cast
from gradwire.primitives.movement import full_like, move_axis
from gradwire.primitives.operands import check_axis, promote
from gradwire.transforms.batching import batch
from gradwire.transforms.derivatives import pull_back, push_forward
from gradwire.transforms.jacobians import jacobian_of
from gradwire.transforms.trees import leaves, refill, tree_map

Function: TypeAlias = Callable[..., Any]
_serials = itertools.count()


def _check_function(f: object) -> None:
    if not callable(f):
        raise ArgumentError(f"{brief(f)} is not a function", "give a lambda, an op or a transform")


def check_differentiable(x: Tensor, what: str) -> Tensor:
    if not is_inexact(x.dtype):
        raise DerivativeError(
            f"{what} is {x.dtype}, which has no derivative", "give it a float or complex dtype"
        )
    return x


def _marked(argument: Any) -> Any:
    return tree_map(
        lambda x: MARK(
            check_differentiable(checked_tensor(x), "the argument"), serial=next(_serials)
        ),
        argument,
    )


def _call_marked(
    f: Function, argnums: int | Sequence[int], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, Any]:
    """Call `f`, and give its result with the arguments that `argnums` picks."""
    args = list(args)
    numbers = [argnums] if isinstance(argnums, int) else argnums
    for number in numbers:
        if not -len(args) <= number < len(args):
            raise ArgumentError(
                f"argnums has {number}, but there are {len(args)} arguments", "count them from 0"
            )
    for number in {number % len(args) for number in numbers}:
        args[number] = _marked(args[number])
    picked = args[argnums] if isinstance(argnums, int) else tuple(args[n] for n in argnums)
    return tree_map(checked_tensor, f(*args, **kwargs)), picked


def value_and_grad(f: Function, argnums: int | Sequence[int] = 0) -> Function:
    """Like `grad`, but the function gives the pair of `f`'s value and its gradient."""
    _check_function(f)

    def value_and_gradient(*args: Any, **kwargs: Any) -> Any:
        y, picked = _call_marked(f, argnums, args, kwargs)
        if not isinstance(y, Tensor) or y.shape or y.dtype.kind != "f":
            raise DerivativeError(
                f"the function must give a real float scalar, not {brief(y)}",
                "reduce it with sum() or mean(), or use jacobian",
            )
        return y, refill(picked, pull_back([(y, full_like(y, 1))], leaves(picked)))

    return value_and_gradient


def grad(f: Function, argnums: int | Sequence[int] = 0) -> Function:
    """The gradient of a real scalar function; a tuple of them where `argnums` is a list."""
    both = value_and_grad(f, argnums)
    return lambda *args, **kwargs: both(*args, **kwargs)[1]


def jacobian(f: Function, argnums: int | Sequence[int] = 0) -> Function:
    """Every derivative of `f`, shaped `out.shape + arg.shape`."""
    _check_function(f)

    def jacobians(*args: Any, **kwargs: Any) -> Any:
        result, picked = _call_marked(f, argnums, args, kwargs)
        for y in leaves(result):
            check_differentiable(y, "the result")
        return tree_map(lambda y: tree_map(lambda x: jacobian_of(y, x), picked), result)

    return jacobians


def hessian(f: Function, argnums: int | Sequence[int] = 0) -> Function:
    """Every second derivative of `f`, shaped `out.shape + arg.shape + arg.shape`."""
    return jacobian(jacobian(f, argnums), argnums)


def _tangent_for(x: Tensor, tangent: Any) -> Tensor:
    dx = checked_tensor(tangent)
    if dx.shape != x.shape or (dx.dtype.kind == "c" and x.dtype.kind != "c"):
        raise ShapeError(f"the tangent is {dx}, for {x}", "give it the primal's shape and dtype")
    return cast(promote(tangent, x)[0], x.dtype)


def jvp(f: Function, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """The value of `f` at `primals`, and its derivative along `tangents`."""
    _check_function(f)
    if not (isinstance(primals, list | tuple) and isinstance(tangents, list | tuple)):
        raise ArgumentError("primals and tangents are not lists", "write jvp(f, [x], [t])")
    args = _marked(tuple(primals))
    xs, dxs = leaves(args), leaves(tuple(tangents))
    if not xs or len(xs) != len(dxs):
        raise ArgumentError(f"{len(dxs)} tangents for {len(xs)} primals", "give one for each")
    seeds = {x: _tangent_for(x, dx) for x, dx in zip(xs, dxs, strict=True)}
    value = tree_map(checked_tensor, f(*args))
    return value, refill(value, push_forward(leaves(value), seeds))


def _axis_for_each(axes: Any, count: int, name: str) -> Sequence[int | None]:
    each = axes if isinstance(axes, list | tuple) else [axes] * count
    if len(each) != count or not all(axis is None or type(axis) is int for axis in each):
        raise ArgumentError(
            f"{name} is {brief(axes)}", f"give one axis, or a list of {count}, each an axis or None"
        )
    return each


def vmap(f: Function, in_axes: Any = 0, out_axes: Any = 0) -> Function:
    """Vectorise `f` over an axis. `None` in `in_axes` leaves that argument whole."""
    _check_function(f)

    def mapped(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            raise ArgumentError("a mapped function takes no keywords", "pass arguments in order")
        batches: dict[Tensor, Tensor] = {}

        def row_of(argument: Any, axis: int) -> Tensor:
            x = checked_tensor(argument)
            x = move_axis(x, check_axis(axis, x.ndim), 0)
            row = variable(x.spec._replace(shape=x.shape[1:]))
            batches[row] = x
            return row

        def rows_of(argument: Any, axis: int | None) -> Any:
            return argument if axis is None else tree_map(lambda x: row_of(x, axis), argument)

        rows = list(map(rows_of, args, _axis_for_each(in_axes, len(args), "in_axes")))
        sizes = list(dict.fromkeys(x.shape[0] for x in batches.values()))
        if not sizes:
            raise ArgumentError("no argument is mapped", "give an axis for at least one")
        if len(sizes) > 1:
            raise ShapeError(
                f"the mapped axes have the sizes {sizes}",
                "make them equal, or leave an argument whole with None in in_axes",
            )
        result = tree_map(checked_tensor, f(*rows))
        result = refill(result, batch(leaves(result), batches))
        if isinstance(result, tuple | list) and isinstance(out_axes, tuple | list):
            axes = _axis_for_each(out_axes, len(result), "out_axes")
            return tuple(map(_placed, result, axes))
        return _placed(result, _axis_for_each(out_axes, 1, "out_axes")[0])

    return mapped


def _placed(result: Any, axis: int | None) -> Any:
    if axis is None:
        raise ArgumentError("out_axes has None", "give the axis where each result's batch goes")
    return tree_map(lambda y: move_axis(y, 0, check_axis(axis, y.ndim)), result)


TRANSFORMS: dict[str, Function] = {
    f.__name__: f for f in (vmap, grad, value_and_grad, jacobian, hessian, jvp)
}
