"""Rewrites that keep every value, NaN and signed zeros included, and save work."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradwire.dtypes import FLOAT16, FLOAT32, FLOAT64
from gradwire.graph import (
    CONSTANT,
    VARIABLE,
    Graph,
    Primitive,
    Tensor,
    constant,
    located,
    topological,
    tracing,
)
from gradwire.ops.images import CORRELATE
from gradwire.ops.products import MATMUL
from gradwire.primitives import movement
from gradwire.primitives.elementwise import CAST, COMPLEX, IMAG, REAL, REQUIRE, WHERE, cast
from gradwire.primitives.movement import (
    BROADCAST,
    CONCAT,
    PERMUTE,
    RESHAPE,
    SLICE,
    SUM,
    broadcast,
    permute,
    reshape,
    swap_last_axes,
)
from gradwire.primitives.windows import WINDOWS


def simplify(
    graph: Graph, expand: Callable[[Primitive], bool] = lambda p: p.numpy is None
) -> Graph:
    """Rebuild the graph, with each primitive that `expand` picks replaced by its formula."""
    has_images = any(node.primitive in (WINDOWS, CORRELATE) for node in topological(graph.outputs))
    with tracing():
        return Graph(graph.inputs, _Simplifier(expand, has_images).rebuild(graph.outputs, {}))


def _scalar(x: Tensor) -> Any:
    """The one number that fills `x`, if it is a constant."""
    base = _unstretched(x)
    return base.attrs["value"].item() if base.primitive is CONSTANT and base.size == 1 else None


def _unstretched(x: Tensor) -> Tensor:
    return x.args[0] if x.primitive is BROADCAST else x


def _shrunk(x: Tensor, shape: Sequence[int]) -> Tensor:
    return broadcast(_unstretched(x), shape)


class _Simplifier:
    def __init__(self, expand: Callable[[Primitive], bool], has_images: bool) -> None:
        self.expand, self.has_images = expand, has_images

    def rebuild(self, outputs: Sequence[Tensor], new: dict[Tensor, Tensor]) -> list[Tensor]:
        for node in topological(outputs, lambda node: node not in new):
            with located(node.origin):
                if node.primitive is VARIABLE:
                    new[node] = node
                elif node.size == 0:
                    new[node] = constant(np.empty(node.shape, node.dtype))
                elif node.primitive is CONSTANT:
                    new[node] = constant(node.attrs["value"])
                else:
                    new[node] = self.build(node.primitive, [new[x] for x in node.args], node.attrs)
        return [new[output] for output in outputs]

    def inline(self, formula: Callable[..., Tensor], *args: Tensor) -> Tensor:
        return self.rebuild([formula(*args)], {arg: arg for arg in args})[0]

    def build(self, primitive: Primitive, args: list[Tensor], attrs: dict[str, Any]) -> Tensor:
        if primitive.family == "view":
            return self.view(primitive, args[0], attrs)
        y = primitive(*args, **attrs)
        if (formula := primitive.formula) and self.expand(primitive):
            return self.inline(lambda *xs: formula(*xs, **attrs), *args)
        if primitive.family == "leaf":
            return y
        if primitive.family in ("reduction", "product", "index") and args[0].size == 0:
            return self.inline(lambda: movement.zeros_like(y))
        computes = primitive.family not in ("layout", "index") and primitive not in (CAST, WHERE)
        if computes and args[-1].dtype == FLOAT16:  # float16 is a storage format.
            return self.inline(
                lambda *xs: cast(
                    primitive(
                        *[cast(x, FLOAT32) if x.dtype == FLOAT16 else x for x in xs], **attrs
                    ),
                    y.dtype,
                ),
                *args,
            )
        if (moved := self.in_memory_order(y)) is not None:
            return moved
        if primitive.family == "elementwise":
            return self.elementwise(y)
        if primitive is MATMUL and args[0].shape[-1] == 1:
            return self.inline(lambda a, b: a * b + 0, *args)  # A sum starts from +0.0.
        if primitive is SUM and args[0].primitive is MATMUL:
            return self.summed_product(y)
        return y

    def view(self, primitive: Primitive, x: Tensor, attrs: dict[str, Any]) -> Tensor:
        """Keep broadcasts outermost, where the rules for their users can see them."""
        y = primitive(x, **attrs)
        base = _unstretched(x)
        if base.primitive is CONSTANT and base.size == 1:
            return broadcast(constant(base.attrs["value"].reshape([1] * y.ndim)), y.shape)
        if primitive is BROADCAST:
            return broadcast(x, y.shape)
        if primitive is RESHAPE and x.primitive is PERMUTE and y.shape == x.shape[: y.ndim]:
            # Dropping a window's reduced axes must not hide the order that an image lies in.
            order, (inner,) = x.attrs["order"][: y.ndim], x.args
            if sorted(order) == list(range(y.ndim)):
                return permute(reshape(inner, inner.shape[: y.ndim]), order)
        if primitive is RESHAPE:
            sizes = [(n, m) for n, m in zip(x.shape, base.shape, strict=True) if n != 1]
            if [n for n, _ in sizes] != [n for n in y.shape if n != 1]:
                return reshape(x, y.shape)
            small = iter(m for _, m in sizes)
            return broadcast(
                reshape(base, [n if n == 1 else next(small) for n in y.shape]), y.shape
            )
        if primitive is SLICE:
            stretched = base.shape[attrs["axis"]] == 1
            return broadcast(base if stretched else SLICE(base, **attrs), y.shape)
        if primitive is WINDOWS:
            if (moved := self.in_memory_order(y)) is not None:
                return moved
            if base.shape[attrs["axis"]] == 1:
                return broadcast(reshape(base, (*base.shape, 1)), y.shape)
            return broadcast(WINDOWS(base, **attrs), y.shape)
        assert primitive is PERMUTE
        swaps = attrs["order"] == (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)
        if swaps and x.primitive is MATMUL:
            return self.inline(lambda a, b: swap_last_axes(b) @ swap_last_axes(a), *x.args)
        return broadcast(permute(base, attrs["order"]), y.shape)

    def in_memory_order(self, y: Tensor) -> Tensor | None:
        """Work on images in the order that they lie in, and permute the result instead.

        This keeps the channels last from one convolution to the next.
        """
        computes = y.primitive.family in ("elementwise", "reduction")
        if not (self.has_images and y.ndim > 2 and (computes or y.primitive in (CONCAT, WINDOWS))):
            return None
        whole = [x for x in y.args if x.primitive is not BROADCAST]
        orders = {x.attrs["order"] if x.primitive is PERMUTE else None for x in whole}
        order = orders.pop() if len(orders) == 1 else None
        if not order or order[0] != 0 or order[1] < 2 or list(order[2:]) != sorted(order[2:]):
            return None
        back, attrs = np.argsort(order).tolist(), dict(y.attrs)
        if "axis" in attrs:
            attrs["axis"] = order[attrs["axis"]]
        if "axes" in attrs:
            attrs["axes"] = tuple(sorted(order[axis] for axis in attrs["axes"]))
        args = [self.view(PERMUTE, x, {"order": tuple(back)}) for x in y.args]
        result = self.build(y.primitive, args, attrs)
        return self.view(PERMUTE, result, {"order": (*order, *range(len(order), y.ndim))})

    def elementwise(self, y: Tensor) -> Tensor:
        primitive, args = y.primitive, y.args
        shape = tuple(map(max, zip(*[_unstretched(x).shape for x in args], strict=True)))
        if shape != y.shape:  # Compute once what a broadcast would repeat.
            return broadcast(
                self.build(primitive, [_shrunk(x, shape) for x in args], y.attrs), y.shape
            )
        numbers = [_scalar(x) for x in args]
        if primitive is REQUIRE:
            return args[1] if numbers[0] else y
        if None not in numbers and primitive.numpy:
            with np.errstate(all="ignore"):
                value = primitive.numpy(*[x.attrs["value"] for x in args], **y.attrs)
                return constant(np.asarray(value, y.dtype))
        if primitive is WHERE and numbers[0] is not None:
            return args[1] if numbers[0] else args[2]
        if primitive in (REAL, IMAG) and args[0].primitive is COMPLEX:
            return args[0].args[primitive is IMAG]
        if primitive is CAST and y.dtype == FLOAT16 and args[0].dtype not in (FLOAT32, FLOAT64):
            return CAST(CAST(args[0], to=FLOAT32), to=FLOAT16)
        if y.dtype.kind != "c":
            if primitive.name in ("multiply", "divide") and numbers[1] == 1:
                return args[0]
            if primitive.name == "multiply" and numbers[0] == 1:
                return args[1]
        return y

    def summed_product(self, y: Tensor) -> Tensor:
        """A sum of products over a batch is one product with a longer inner axis."""
        axes, rank = y.attrs["axes"], y.ndim
        if axes[-1] >= rank - 2:
            return y
        kept = [axis for axis in range(rank - 2) if axis not in axes]
        depth = y.args[0].size // y.size * y.args[0].args[0].shape[-1]

        def folded(x: Tensor) -> Tensor:  # From [..., inner, outer].
            moved = permute(x, [*kept, *axes, rank - 2, rank - 1])
            return reshape(moved, [*(x.shape[axis] for axis in kept), depth, x.shape[-1]])

        return self.inline(
            lambda a, b: reshape(swap_last_axes(folded(swap_last_axes(a))) @ folded(b), y.shape),
            *y.args[0].args,
        )
