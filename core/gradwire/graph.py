"""The immutable graph: tensors, the primitives that make them, and the trace that holds them."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, NoReturn, TypeAlias

import numpy as np

from gradwire.dtypes import Array, DType, Shape
from gradwire.errors import ArgumentError, GradwireError, LimitError, Origin, ShapeError
from gradwire.limits import HIGHEST_RANK, Limits
from gradwire.registry import OPS

# Backends handle a family as a whole. A "routine" is one library call that nothing fuses with.
Family: TypeAlias = Literal[
    "leaf", "view", "elementwise", "reduction", "scan", "product", "layout", "index", "routine"
]
Tangents: TypeAlias = Sequence["Tensor | None"]


class Spec(NamedTuple):
    shape: Shape
    dtype: DType


@dataclass(frozen=True, eq=False, repr=False)
class Primitive:
    """An operation with all its rules. Operands already agree in shape and dtype."""

    name: str
    family: Family
    infer: Callable[..., Spec]  # (*args, **attrs)
    numpy: Callable[..., Any] | None = None  # (*arrays, **attrs)
    # The same in other primitives, for an executor that lacks this one.
    formula: "Callable[..., Tensor] | None" = None
    # (y, tangents) to y's tangent. None stands for zero, here and in the tangents.
    jvp: "Callable[[Tensor, Tangents], Tensor | None] | None" = None
    # (dy, y, position) to the cotangent of that operand, in which y is linear.
    transpose: "Callable[[Tensor, Tensor, int], Tensor] | None" = None
    # (size, **attrs) to the attrs that apply once every operand has a leading batch axis.
    batch: Callable[..., dict[str, Any]] = lambda size, **attrs: attrs
    flops: "Callable[[Tensor], int]" = lambda y: 0

    def __call__(self, *args: "Tensor", **attrs: Hashable) -> "Tensor":
        trace = current_trace()
        trace.charge_step()
        key = (self, *[arg.id for arg in args], *attrs.items())
        node = trace.nodes.get(key)
        if node is None:
            node = trace.add(key, Tensor(self, args, attrs, self.infer(*args, **attrs)))
        return node

    def __repr__(self) -> str:
        return self.name


def _operator(name: str, reflected: bool = False) -> Callable[["Tensor", Any], "Tensor"]:
    def method(x: "Tensor", other: Any) -> "Tensor":
        y: Tensor = OPS[name](other, x) if reflected else OPS[name](x, other)
        return y

    return method


_ids = itertools.count()


class Tensor:
    """A node of the graph. Ids rise as nodes are made, so sorting by id is a topological sort."""

    __slots__ = ("args", "attrs", "dtype", "id", "origin", "primitive", "shape")
    __array_ufunc__ = None  # Makes `array + tensor` come here.

    def __init__(
        self, primitive: Primitive, args: tuple["Tensor", ...], attrs: dict[str, Any], spec: Spec
    ) -> None:
        self.primitive, self.args, self.attrs = primitive, args, attrs
        self.shape, self.dtype = spec
        self.id = next(_ids)
        self.origin = Origin()

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def T(self) -> "Tensor":
        y: Tensor = OPS["transpose"](self)
        return y

    def __repr__(self) -> str:
        return f"a {self.dtype} tensor of shape {self.shape}"

    def __hash__(self) -> int:
        return self.id

    def __bool__(self) -> NoReturn:
        raise ArgumentError("a traced tensor has no truth value", "choose with where(cond, a, b)")

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ArgumentError(
            "a traced tensor is not an array", "use gradwire's ops, and stack() for a list"
        )

    def __iter__(self) -> Iterator["Tensor"]:
        if not self.shape:
            raise ShapeError("a scalar has no rows to iterate over")
        return (self[row] for row in range(self.shape[0]))

    def __neg__(self) -> "Tensor":
        y: Tensor = OPS["negative"](self)
        return y

    def __abs__(self) -> "Tensor":
        y: Tensor = OPS["abs"](self)
        return y

    def __invert__(self) -> "Tensor":
        y: Tensor = OPS["bitwise_not"](self)
        return y

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_div"), _operator("floor_div", True)
    __mod__, __rmod__ = _operator("floor_mod"), _operator("floor_mod", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __and__ = __rand__ = _operator("bitwise_and")
    __or__ = __ror__ = _operator("bitwise_or")
    __xor__ = __rxor__ = _operator("bitwise_xor")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__ = _operator("equal")  # type: ignore[assignment]
    __ne__ = _operator("not_equal")  # type: ignore[assignment]
    __getitem__ = _operator("getitem")


class Trace:
    """Shares equal nodes, and charges work to a budget as it is done."""

    STEPS_PER_NODE = 5  # Work that finds an existing node must run out too.

    def __init__(self, limits: Limits | None = None) -> None:
        self.limits = limits
        self.nodes: dict[Hashable, Tensor] = {}
        self.values: dict[Tensor, int] = {}  # Integer scalar inputs that may serve as sizes.
        self.rows: int | None = None  # Set while a loss is read. See check_rows_do_not_cross.
        self.origin = Origin()
        self.steps = 0

    def charge_step(self, count: int = 1) -> None:
        self.steps += count
        if self.limits and self.steps > self.limits.max_graph_nodes * self.STEPS_PER_NODE:
            self._refuse(self.limits)

    def add(self, key: Hashable, node: Tensor) -> Tensor:
        if self.limits and len(self.nodes) >= self.limits.max_graph_nodes:
            self._refuse(self.limits)
        if node.ndim > HIGHEST_RANK:
            raise LimitError(f"a tensor of rank {node.ndim} is past the limit of {HIGHEST_RANK}")
        if math.prod(filter(None, node.shape)) >= 1 << 58:
            raise LimitError(f"a tensor of shape {node.shape} has too many elements")
        node.origin = self.origin
        self.nodes[key] = node
        return node

    @staticmethod
    def _refuse(limits: Limits) -> NoReturn:
        raise LimitError(
            f"the program grows past the limit of {limits.max_graph_nodes:,} graph nodes",
            "shorten it or nest fewer transforms, or raise the setting max_graph_nodes",
        )


_trace: ContextVar[Trace | None] = ContextVar("trace", default=None)


def is_tracing() -> bool:
    return _trace.get() is not None


def current_trace() -> Trace:
    trace = _trace.get()
    if trace is None:
        raise ArgumentError(
            "a traced tensor was used after its function returned", "return it from the function"
        )
    return trace


@contextmanager
def tracing(limits: Limits | None = None) -> Iterator[None]:
    token = _trace.set(Trace(limits))
    try:
        yield
    finally:
        _trace.reset(token)


class located:
    """Stamp the nodes and the errors made inside with their origin."""

    def __init__(self, origin: Origin) -> None:
        self.origin = origin

    def __enter__(self) -> None:
        self.trace = current_trace()
        self.outer, self.trace.origin = self.trace.origin, self.origin

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.trace.origin = self.outer
        if isinstance(error, GradwireError):
            error.locate(self.origin)


VARIABLE = Primitive("variable", "leaf", infer=lambda *, spec, serial: spec)
CONSTANT = Primitive("constant", "leaf", infer=lambda *, value: Spec(value.shape, value.dtype))


def variable(spec: Spec) -> Tensor:
    """A stand-in for a value that comes later, distinct from every other."""
    return VARIABLE(spec=spec, serial=next(_ids))


def constant(value: Array) -> Tensor:
    trace = current_trace()
    trace.charge_step(1 + min(value.size, 1 << 16) // 64)
    # Keyed by bytes, which tell 0.0 from -0.0 and match NaN with NaN.
    key = (CONSTANT, value.dtype, value.shape, value.tobytes())
    node = trace.nodes.get(key)
    if node is None:
        frozen = np.frombuffer(key[-1], value.dtype).reshape(value.shape)
        node = trace.add(key, Tensor(CONSTANT, (), {"value": frozen}, Spec(value.shape, key[1])))
    return node


def topological(
    outputs: Iterable[Tensor],
    follow: Callable[[Tensor], bool] = lambda node: True,
) -> list[Tensor]:
    """List what `outputs` are made from, operands first, through the nodes that pass `follow`."""
    found: dict[int, Tensor] = {}
    pending = list(outputs)
    while pending:
        node = pending.pop()
        if node.id not in found and follow(node):
            found[node.id] = node
            pending.extend(node.args)
    return [found[key] for key in sorted(found)]


def downstream(outputs: Iterable[Tensor], sources: Iterable[Tensor]) -> list[Tensor]:
    """List the nodes on a path from `sources` (left out) to `outputs`, operands first."""
    reached = set(sources)
    oldest = min((source.id for source in reached), default=math.inf)
    nodes = []
    for node in topological(outputs, lambda node: node.id > oldest):
        if not reached.isdisjoint(node.args):
            reached.add(node)
            nodes.append(node)
    return nodes


def substitute(outputs: Sequence[Tensor], values: Mapping[Tensor, Tensor]) -> list[Tensor]:
    """Rebuild `outputs` with each key of `values` replaced by its value."""
    new = dict(values)
    for node in downstream(outputs, values):
        with located(node.origin):
            new[node] = node.primitive(*[new.get(arg, arg) for arg in node.args], **node.attrs)
    return [new.get(output, output) for output in outputs]


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
