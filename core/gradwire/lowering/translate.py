"""Writes one kernel for each node that lives in memory, with its fusable operands inside."""

import math
from collections.abc import Sequence

import numpy as np

from gradwire.dtypes import BOOL, Array, DType, Shape, real_dtype
from gradwire.graph import CONSTANT, Graph, Tensor, topological
from gradwire.lowering.kernels import (
    NO_BUFFER,
    Access,
    Body,
    Buffer,
    Instruction,
    Kernel,
    Product,
    Store,
    restrided,
    row_major,
)
from gradwire.lowering.roots import choose_roots, is_fusable
from gradwire.lowering.views import through_view

# A real value is one instruction; a complex one is two, its real and imaginary parts.
Parts = tuple[int, ...]
TAKES_COMPLEX = {
    *("add", "subtract", "negative", "multiply", "equal", "not_equal", "where", "cast"),
    *("complex", "real", "imag", "sum", "cumsum", "take", "scatter", "concat", "embed"),
}
_LONGEST_PLAIN_DOT = 1 << 12


def _width(dtype: DType) -> int:
    return 2 if dtype.kind == "c" else 1


def _part(access: Access, number: int) -> Access:
    return access._replace(offset=access.offset + number)


def _with_stride(access: Access, axis: int, stride: int) -> Access:
    return access._replace(strides=(*access.strides[:axis], stride, *access.strides[axis + 1 :]))


def _window(access: Access, axis: int, start: int, step: int, size: int) -> Access:
    stride = access.strides[axis]
    moved = access._replace(offset=access.offset + start * stride)
    return _with_stride(moved, axis, stride * step if size > 1 else 0)


class Translation:
    """If it `reads_views`, a product takes an image's patches from where they lie."""

    def __init__(self, graph: Graph, reads_views: bool) -> None:
        self._reads_views = reads_views
        self._copied: dict[int, tuple[Shape, Access]] = {}  # What a reshape's buffer is a copy of.
        self.buffers: list[Buffer] = []
        self.kernels: list[Kernel] = []
        self._places: dict[Tensor, Access] = {}
        self._numbers: dict[Tensor, Array] = {}  # Nodes that are one number throughout.
        for x in graph.inputs:
            self._places[x] = self._allocate(x)
        self.arguments = list(range(len(graph.inputs)))
        nodes = topological(graph.outputs, lambda node: node not in self._places)
        roots = choose_roots(nodes, graph.outputs)
        for node in nodes:
            if node in roots:
                self._translate(node)
        for y in graph.outputs:
            self.arguments.append(self._output_buffer(y))

    def _allocate(self, x: Tensor) -> Access:
        self.buffers.append(Buffer(real_dtype(x.dtype), x.size * _width(x.dtype)))
        return Access(len(self.buffers) - 1, 0, row_major(x.shape, _width(x.dtype)))

    def _output_buffer(self, y: Tensor) -> int:
        place = self._places.get(y)
        whole = Buffer(real_dtype(y.dtype), y.size * _width(y.dtype))
        if (
            place
            and place.buffer not in (NO_BUFFER, *self.arguments)
            and self.buffers[place.buffer] == whole
            and place.strides == row_major(y.shape, _width(y.dtype))
        ):
            return place.buffer
        return self._copy(y).buffer

    def _copy(self, x: Tensor, into: Access | None = None) -> Access:
        into = into or self._allocate(x)
        if x.size:
            self._write(x.shape, "set", [x], into)
        return into

    def _in_memory(self, x: Tensor) -> Access:
        place = self._places.get(x)
        if place and place.buffer != NO_BUFFER:
            return place
        return self._copy(x.args[0] if x.primitive.name == "broadcast" else x)

    def _write(
        self, shape: Shape, combine: str, operands: Sequence[Tensor], into: Access, axes: Shape = ()
    ) -> None:
        body = Body()
        values = self._compute(operands, body)
        stores = tuple(
            Store(
                combine,
                tuple(parts[min(number, len(parts) - 1)] for parts in values),
                _part(into, number),
            )
            for number in range(len(values[0]))
        )
        self.kernels.append(Kernel(shape, body.finish(), stores, axes))

    def _fill_zeros(self, shape: Shape, dtype: DType, into: Access) -> None:
        if math.prod(shape):
            real = real_dtype(dtype)
            zero = Instruction("constant", real, detail=bytes(real.itemsize))
            stores = tuple(Store("set", (0,), _part(into, n)) for n in range(_width(dtype)))
            self.kernels.append(Kernel(shape, (zero,), stores))

    def _translate(self, node: Tensor) -> None:
        name, family, attrs = node.primitive.name, node.primitive.family, node.attrs
        if node.primitive is CONSTANT:
            self._numbers[node] = attrs["value"].reshape(-1)
        elif name == "iota":
            self._places[node] = Access(NO_BUFFER, 0, row_major(node.shape))
        elif family == "view" and node.args[0] in self._numbers:
            self._numbers[node] = self._numbers[node.args[0]]
        elif family == "view":
            self._places[node] = self._view(node, self._places[node.args[0]])
        else:
            into = self._allocate(node)
            if is_fusable(node):
                self._copy(node, into)
            elif family == "reduction":
                self._write(node.args[0].shape, name, node.args, into, attrs["axes"])
            elif family == "scan":
                self._scan(node, into)
            elif name == "packed_matmul":
                self._packed_product(node, into)
            elif family == "product":
                self._product(node, into)
            else:
                {"concat": self._concat, "embed": self._embed, "scatter": self._scatter}[name](
                    node, into
                )
            self._places[node] = into

    def _view(self, node: Tensor, place: Access) -> Access:
        (x,), attrs = node.args, node.attrs
        match node.primitive.name:
            case "broadcast":
                return place
            case "permute":
                return place._replace(strides=tuple(place.strides[axis] for axis in attrs["order"]))
            case "slice":
                return _window(place, attrs["axis"], attrs["start"], attrs["step"], attrs["size"])
            case "windows":
                moved = _window(place, attrs["axis"], 0, attrs["step"], attrs["count"])
                tap = place.strides[attrs["axis"]] * attrs["gap"]
                return moved._replace(strides=(*moved.strides, tap))
        strides = restrided(place.strides, x.shape, node.shape)
        if strides is None:
            copy = self._copy(x)
            self._copied[copy.buffer] = x.shape, place
            return copy._replace(strides=row_major(node.shape, _width(x.dtype)))
        return place._replace(strides=strides)

    def _scan(self, node: Tensor, into: Access) -> None:
        axis = node.attrs["axis"]
        self._write(node.shape, node.primitive.name, node.args, into, (axis,))
        if node.attrs["reverse"]:
            size = node.shape[axis]
            forward = self.kernels.pop()
            self.kernels.append(forward.remapped(lambda a: _window(a, axis, size - 1, -1, size)))

    def _concat(self, node: Tensor, into: Access) -> None:
        axis = node.attrs["axis"]
        for x, start in zip(node.args, node.attrs["starts"], strict=False):
            window = _window(into, axis, start, 1, x.shape[axis])
            if x.primitive.name == "concat" and x not in self._places:
                self._concat(x, window)
            else:
                self._copy(x, window)

    def _embed(self, node: Tensor, into: Access) -> None:
        (x,), axis, start, step = node.args, *(node.attrs[key] for key in ("axis", "start", "step"))
        count, size = x.shape[axis], node.shape[axis]
        first = min(start, start + step * (count - 1))
        gaps = [(0, first), (first + count, size)] if abs(step) == 1 and count else [(0, size)]
        for low, high in gaps:
            shape = (*x.shape[:axis], high - low, *x.shape[axis + 1 :])
            self._fill_zeros(shape, x.dtype, _window(into, axis, low, 1, high - low))
        self._copy(x, _window(into, axis, start, step, count))

    def _scatter(self, node: Tensor, into: Access) -> None:
        axis = node.attrs["axis"]
        self._fill_zeros(node.shape, node.dtype, into)
        target = _with_stride(into, axis, 0)._replace(step=into.strides[axis])
        self._write(node.args[0].shape, "scatter", node.args, target)

    def _product(self, node: Tensor, into: Access) -> None:
        a, b = map(self._in_memory, node.args)
        (*_, rows, columns), depth, dtype = node.shape, node.args[0].shape[-1], node.dtype
        a = a._replace(strides=(*a.strides[:-1], 0), step=a.strides[-1])
        b = b._replace(strides=(*b.strides[:-2], 0, b.strides[-1]), step=b.strides[-2])
        shares_b = rows * math.prod(
            n for n, s in zip(node.shape[:-2], b.strides, strict=False) if not s
        )
        along_both = a.step == b.step == 1 and depth >= 16
        if columns == 1 or (along_both and min(shares_b, columns) <= 3):
            # Too thin to tile: these are dot products, which is a reduction.
            a, b = (x._replace(strides=(*x.strides, x.step), step=0) for x in (a, b))
            loads = [Instruction("load", dtype, access=x) for x in (a, b)]
            body = Body()
            terms = body.add(Instruction("multiply", dtype, tuple(map(body.add, loads))))
            combine = "dot" if depth <= _LONGEST_PLAIN_DOT else "sum"
            store = Store(combine, (terms,), into._replace(strides=(*into.strides, 0)))
            self.kernels.append(Kernel((*node.shape, depth), body.finish(), (store,), (node.ndim,)))
        else:
            self._tile(node, into, Product(a, b, depth, dtype))

    def _packed_product(self, node: Tensor, into: Access) -> None:
        (a, b), (_, depth, width) = map(self._in_memory, node.args), node.args[1].shape
        a = a._replace(strides=(*a.strides[:-1], 0), step=a.strides[-1])
        b = b._replace(strides=(*[0] * (node.ndim - 1), 1), step=width)
        self._tile(node, into, Product(a, b, depth, node.dtype, width))

    def _tile(self, node: Tensor, into: Access, product: Product) -> None:
        if self._reads_views and product.a.buffer in self._copied:
            product = through_view(product, node.shape, *self._copied[product.a.buffer])
        body, stores = (Instruction("product", node.dtype),), (Store("set", (0,), into),)
        self.kernels.append(Kernel(node.shape, body, stores, (), product))

    def _compute(self, operands: Sequence[Tensor], body: Body) -> list[Parts]:
        values: dict[Tensor, Parts] = {}

        def value(x: Tensor) -> Parts:
            return values[x] if x in values else self._fetch(x, body)

        for node in topological(
            operands, lambda x: x not in self._places and x not in self._numbers
        ):
            if node.primitive.name == "take":
                axis, source = node.attrs["axis"], self._in_memory(node.args[0])
                access = _with_stride(source, axis, 0)._replace(step=source.strides[axis])
                values[node] = tuple(
                    body.add(
                        Instruction(
                            "take", real_dtype(node.dtype), value(node.args[1]), _part(access, n)
                        )
                    )
                    for n in range(_width(node.dtype))
                )
            else:
                values[node] = _elementwise(node, [value(x) for x in node.args], body)
        return [value(x) for x in operands]

    def _fetch(self, x: Tensor, body: Body) -> Parts:
        dtype = real_dtype(x.dtype)
        if x in self._numbers:
            parts = np.frombuffer(self._numbers[x].tobytes(), dtype)
            return tuple(
                body.add(Instruction("constant", dtype, detail=n.tobytes())) for n in parts
            )
        place = self._places[x]
        op = "iota" if place.buffer == NO_BUFFER else "load"
        return tuple(
            body.add(Instruction(op, dtype, access=_part(place, n))) for n in range(_width(x.dtype))
        )


def _elementwise(node: Tensor, args: Sequence[Parts], body: Body) -> Parts:
    name, dtype = node.primitive.name, real_dtype(node.dtype)

    def emit(op: str, *operands: int) -> int:
        return body.add(Instruction(op, dtype, operands, detail=node.attrs.get("fallback")))

    if name == "complex":
        return args[0] + args[1]
    if name in ("real", "imag"):
        return (args[0][name == "imag"],)
    if len(args[-1]) == 2 and name == "multiply":
        (a, b), (c, d) = args
        return (
            emit("subtract", emit(name, a, c), emit(name, b, d)),
            emit("add", emit(name, a, d), emit(name, b, c)),
        )
    parts = tuple(
        emit(name, *(arg[min(number, len(arg) - 1)] for arg in args))
        for number in range(len(args[-1]))
    )
    if len(parts) == 2 and node.dtype == BOOL:
        return (emit("bitwise_and" if name == "equal" else "bitwise_or", *parts),)
    return parts
