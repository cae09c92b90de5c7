"""Finds the plan for a question, and runs it. A server puts its own policy in here."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeVar

from gradwire.dtypes import Array
from gradwire.errors import StoppedError
from gradwire.graph import tracing
from gradwire.limits import Limits
from gradwire.planning.backend import Backend
from gradwire.planning.cache import Cache
from gradwire.planning.interpreter import StopFlag
from gradwire.planning.on_cpu import CPU
from gradwire.planning.plan import NO_WEIGHTS, Plan
from gradwire.planning.weights import Weights
from gradwire.programs.computation import Traced

Fact = TypeVar("Fact")


class Traceable(Protocol):
    def trace(self, limits: Limits) -> Traced: ...

    def __hash__(self) -> int: ...


class Entry:
    """A plan, with the names of its results."""

    def __init__(self, key: Traceable, limits: Limits, backend: Backend) -> None:
        with tracing(limits):
            traced = key.trace(limits)
        self.outputs, self.gradients = traced.outputs, traced.gradients
        self.plan = Plan(traced.graph, traced.fixed, traced.carried, backend)
        self.plan.cost.check(limits, replies=traced.is_reply)


class Runner:
    """This one is the library's: it compiles whatever it meets, at once."""

    stop: StopFlag | None = None

    def __init__(self, limits: Limits, backend: Backend = CPU) -> None:
        self.limits, self.backend = limits, backend
        self._known = Cache[Any](256)

    def remembered(self, key: Hashable, find: Callable[[], Fact]) -> Fact:
        """Keep what tracing has found out."""
        known: tuple[Fact] = self._known.get(key) or self._known.put(key, (find(),))
        return known[0]

    def entry(self, key: Traceable, compiled: bool = False) -> Entry:
        """Without `compiled`, the plan may be interpreted at first, and round differently later."""

        def make() -> Entry:
            entry = Entry(key, self.limits, self.backend)
            entry.plan.compile()
            return entry

        return self.remembered((Entry, key), make)

    def check_stop(self) -> None:
        if self.stop and self.stop[0]:
            raise StoppedError

    def expect(self, seconds: float, output_bytes: int = 0) -> None:
        """Told of work before it is done."""

    def run(
        self, entry: Entry, arrays: Sequence[Array], weights: Weights = NO_WEIGHTS
    ) -> tuple[Array, ...]:
        self.expect(entry.plan.seconds, entry.plan.cost.output_bytes)
        return entry.plan.run(arrays, self.stop, weights)
