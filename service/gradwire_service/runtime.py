"""What a worker keeps between requests, and what a handler gets for one request."""

from collections.abc import Sequence
from typing import Any

from gradwire.dtypes import Array
from gradwire.planning.interpreter import StopFlag
from gradwire_service.plans import Entry, Plans, Traceable
from gradwire_service.pool.threads import Threads
from gradwire_service.settings import Settings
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


class NeedsThread(Exception):
    """The handler has met work too long for the event loop, and will be run again on a thread."""


class Call:
    """One request. It is on the event loop until it has a stop flag."""

    def __init__(self, runtime: Runtime, numbers: Numbers) -> None:
        self.runtime, self.read = runtime, numbers.read
        self.stop: StopFlag | None = None

    def leave_loop(self) -> None:
        if self.stop is None:
            raise NeedsThread

    def entry(self, key: Traceable) -> Entry:
        if self.stop is not None:
            return self.runtime.plans.prepare(key)
        entry = self.runtime.plans.ready(key)
        if entry is None:
            raise NeedsThread
        return entry

    def run(self, entry: Entry, arrays: Sequence[Array]) -> dict[str, Any]:
        """Give the outputs and the gradients by name."""
        plan = entry.plan
        if plan.seconds + plan.cost.output_bytes / _BYTES_WRITTEN_PER_SECOND > LOOP_SECONDS:
            self.leave_loop()
        results = iter(plan.run(arrays, self.stop))
        return {
            "outputs": dict(zip(entry.outputs, results, strict=False)),
            "gradients": dict(zip(entry.gradients, results, strict=True)),
        }
