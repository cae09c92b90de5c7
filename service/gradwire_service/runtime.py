"""What a worker keeps between requests, and what a handler gets for one request."""

from collections.abc import Callable, Hashable

from gradwire.planning.interpreter import StopFlag
from gradwire.programs.runner import Entry, Fact, Runner, Traceable
from gradwire_service.plans import Plans
from gradwire_service.pool.threads import Threads
from gradwire_service.settings import Settings
from gradwire_service.store.models import Models
from gradwire_service.store.storage import Storage
from gradwire_service.wire.decode import Decoder, Numbers
from gradwire_service.wire.native import codec

# The event loop does work itself up to about this long; a hop to a thread would slow it more.
LOOP_SECONDS = 1e-3
_BYTES_WRITTEN_PER_SECOND = 1e9


class Runtime:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.codec = codec()
        self.decoder = Decoder(settings, self.codec)
        self.plans = Plans(settings)
        self.threads = Threads(settings)
        self.storage = Storage(settings.data_dir)
        self.models = Models(self.storage, settings.max_cached_model_bytes)
        self.is_draining = False


class NeedsThread(Exception):
    """The handler has met work too long for the event loop, and will be run again on a thread."""

    def __init__(self, lane: str | None = None) -> None:
        self.lane = lane


class Call(Runner):
    """One request's runner. It is on the event loop until it has a stop flag."""

    status: int | None = None  # Where it is not the route's usual one.
    default_moves: int | None = None  # The model's count, when a training request came.

    def __init__(
        self, runtime: Runtime, numbers: Numbers | None = None, stop: StopFlag | None = None
    ) -> None:
        self.runtime, self.stop = runtime, stop
        self.read = (numbers or Numbers(runtime.decoder, b"", b"")).read
        self.limits, self._known = runtime.settings.limits, runtime.plans.facts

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
            return self.runtime.plans.prepare(key, compiled)
        entry = None if compiled else self.runtime.plans.ready(key)
        if entry is None:
            raise NeedsThread
        return entry

    def expect(self, seconds: float, output_bytes: int = 0) -> None:
        if seconds + output_bytes / _BYTES_WRITTEN_PER_SECOND > LOOP_SECONDS:
            self.leave_loop()
