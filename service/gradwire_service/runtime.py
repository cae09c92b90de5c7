"""What a worker keeps between requests, and what a handler gets for one request."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from gradwire.dtypes import Array, DType
from gradwire.models.stacking import Stacker
from gradwire.planning.interpreter import StopFlag
from gradwire.planning.plan import NO_WEIGHTS
from gradwire.planning.weights import Weights
from gradwire.programs.runner import Entry, Fact, Runner, Traceable
from gradwire.training.step import Step
from gradwire_service.board import Board
from gradwire_service.budget import Reservation
from gradwire_service.plans import Plans
from gradwire_service.pool.threads import Threads
from gradwire_service.problems import QueueFull
from gradwire_service.settings import Settings
from gradwire_service.store.models import Models
from gradwire_service.store.opening import open_storage
from gradwire_service.wire.decode import Decoder, Numbers
from gradwire_service.wire.native import codec
from gradwire_service.wire.tensors import WireTensor

# The event loop does work itself up to about this long; a hop to a thread would slow it more.
LOOP_SECONDS = 1e-3
_BYTES_WRITTEN_PER_SECOND = 1e9
_LOOP_MEMORY_BYTES = 8 << 20


class Runtime:
    def __init__(self, settings: Settings, board: Board) -> None:
        self.settings, self.board = settings, board
        self.codec = codec()
        self.decoder = Decoder(settings, self.codec)
        self.no_numbers = Numbers(self.decoder)
        self.plans = Plans(settings, board)
        self.threads = Threads(settings, board)
        self.storage = open_storage(settings)
        self.models = Models(self.storage, settings.max_cached_model_bytes)
        self.is_draining = False


class NeedsThread(Exception):
    """The handler has met work too long for the event loop, and will be run again on a thread."""

    def __init__(self, lane: str | None = None) -> None:
        self.lane = lane


class Run(NamedTuple):
    entry: Entry
    arrays: Sequence[Array]
    weights: Weights
    results: Sequence[Array]


class Call(Runner):
    """One request's runner. It is on the event loop until it has a stop flag."""

    status: int | None = None  # Where it is not the route's usual one.
    default_moves: int | None = None  # The model's count, when a training request came.

    attached = memoryview(b"")  # The raw tensors that followed the JSON.
    only_predicts = False  # The caller's key.
    is_repeatable = False  # A handler's word that its reply is just its plan's results.
    ask_stacker: Callable[[Runner], Stacker | None] | None = None
    runs = 0
    last_run: Run | None = None

    def __init__(self, runtime: Runtime, stop: StopFlag | None = None) -> None:
        self.runtime, self.stop, self.backend = runtime, stop, runtime.plans.backend
        self.numbers = runtime.no_numbers
        self.limits, self._known = runtime.settings.limits, runtime.plans.facts
        self.memory = Reservation.for_work(runtime.board, runtime.settings)

    def read(self, name: str, tensor: WireTensor, default: DType | None = None) -> Array:
        return self.numbers.read(name, tensor, default)

    def stacker(self) -> Stacker | None:
        return self.ask_stacker and self.ask_stacker(self)

    def reserve(self, size: int) -> None:
        """Hold this much of the server's memory until the request ends. A thread waits for it."""
        if size > _LOOP_MEMORY_BYTES:
            self.leave_loop()
        try:
            self.memory.grow(
                size, 0 if self.stop is None else self.runtime.settings.max_wait_seconds, self.stop
            )
        except QueueFull:
            self.leave_loop()
            raise

    def leave_loop(self, lane: str | None = None) -> None:
        """Requests in one lane go one at a time, and wait without holding a thread."""
        if self.stop is None:
            raise NeedsThread(lane)

    def remembered(self, key: Hashable, find: Callable[[], Fact]) -> Fact:
        def find_on_thread() -> Fact:
            self.leave_loop()
            return find()

        return super().remembered(key, find_on_thread)

    def entry(self, key: Traceable, compiled: bool = False) -> Entry:
        if self.stop is not None:
            prepared = self.runtime.plans.prepare(key, compiled)
            if isinstance(key, Step):  # It is repeated, and never comes to `run`.
                self.reserve(prepared.plan.cost.peak_bytes)
            return prepared
        entry = None if compiled else self.runtime.plans.ready(key)
        if entry is None:
            raise NeedsThread
        return entry

    def run(
        self, entry: Entry, arrays: Sequence[Array], weights: Weights = NO_WEIGHTS
    ) -> tuple[Array, ...]:
        self.reserve(entry.plan.cost.peak_bytes - sum(x.nbytes for x in weights.arrays))
        results = super().run(entry, arrays, weights)
        self.runs, self.last_run = self.runs + 1, Run(entry, arrays, weights, results)
        return results

    def expect(self, seconds: float, output_bytes: int = 0) -> None:
        if seconds + output_bytes / _BYTES_WRITTEN_PER_SECOND > LOOP_SECONDS:
            self.leave_loop()
        self.reserve(output_bytes)
