"""Prometheus metrics, summed over all processes. Every label has a fixed, small set of values."""

import bisect
import itertools
from collections.abc import Iterator, Sequence

from gradwire_service import board
from gradwire_service.board import Board

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_GAUGES = {
    board.BODY_BYTES: ("reserved_body_bytes", "Memory held for request bodies and unsent replies."),
    board.WORK_BYTES: ("reserved_work_bytes", "Memory held for computing."),
    board.QUEUED: ("queued_requests", "Long requests that are running or waiting."),
    board.CONNECTIONS: ("connections", "Open connections."),
}
COUNTERS = {
    "compilations": "Plans compiled.",
    "compilation_failures": "Plans that failed to compile, and stay interpreted.",
    "compilation_seconds": "Time spent compiling.",
    "batched_requests": "Predictions that were run together with others.",
    "training_runs": "Training runs that stored a version.",
    "training_steps": "Optimiser steps of those runs.",
    "job_failures": "Background jobs that failed.",
    "database_away_seconds": "Time for which workers could not reach a cluster's database.",
    "worker_restarts": "Workers that died or hung, and were replaced.",
}
_BOUNDS = (
    0.0001,
    0.00025,
    0.0005,
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    1,
    2.5,
    10,
    60,
)
_STATUSES = (
    200,
    201,
    202,
    204,
    400,
    401,
    403,
    404,
    405,
    408,
    409,
    413,
    415,
    422,
    429,
    431,
    500,
    503,
    504,
    507,
)
_STATUS_CELLS = {status: cell for cell, status in enumerate(_STATUSES)}
# A route's cells: one a status and one for any other, then the buckets, then the seconds.
_BUCKETS = len(_STATUSES) + 1
_SECONDS = _BUCKETS + len(_BOUNDS) + 1
_FIRST_ROUTE = board.GAUGES + len(COUNTERS)


def count(shared: Board, counter: str, amount: float = 1) -> None:
    shared.mine[board.GAUGES + list(COUNTERS).index(counter)] += amount


def count_run(shared: Board, steps: int) -> None:
    count(shared, "training_runs")
    count(shared, "training_steps", steps)


class RouteMeter:
    def __init__(self, shared: Board, number: int) -> None:
        self.first = _FIRST_ROUTE + number * (_SECONDS + 1)
        self._cells = shared.mine[self.first : self.first + _SECONDS + 1]
        assert len(self._cells) == _SECONDS + 1, "the board has no room for this many routes"

    def note(self, status: int, seconds: float) -> None:
        cells = self._cells
        cells[_STATUS_CELLS.get(status, _BUCKETS - 1)] += 1
        cells[_BUCKETS + bisect.bisect_left(_BOUNDS, seconds)] += 1
        cells[_SECONDS] += seconds


class Metrics:
    def __init__(self, shared: Board, routes: Sequence[str]) -> None:
        self._board = shared
        self.meters = {name: RouteMeter(shared, number) for number, name in enumerate(routes)}

    def _totals(self, first: int, count: int) -> list[float]:
        return list(map(self._board.total, range(first, first + count)))

    def _lines(self) -> Iterator[str]:
        def family(name: str, kind: str, description: str) -> str:
            return f"# HELP gradwire_{name} {description}\n# TYPE gradwire_{name} {kind}"

        for cell, (name, description) in _GAUGES.items():
            yield family(name, "gauge", description)
            yield f"gradwire_{name} {self._board.total(cell)}"
        for cell, (name, description) in enumerate(COUNTERS.items(), board.GAUGES):
            yield family(f"{name}_total", "counter", description)
            yield f"gradwire_{name}_total {self._board.total(cell)}"
        totals = {
            route: self._totals(meter.first, _SECONDS + 1) for route, meter in self.meters.items()
        }
        used = {route: cells for route, cells in totals.items() if any(cells)}
        yield family("requests_total", "counter", "Requests answered, by operation and status.")
        for route, cells in used.items():
            for status, number in zip((*_STATUSES, "other"), cells, strict=False):
                if number:
                    yield f'gradwire_requests_total{{route="{route}",status="{status}"}} {number}'
        yield family("request_seconds", "histogram", "Time until the reply began, by operation.")
        for route, cells in used.items():
            below = list(itertools.accumulate(cells[_BUCKETS:_SECONDS]))
            for bound, number in zip((*_BOUNDS, "+Inf"), below, strict=True):
                yield f'gradwire_request_seconds_bucket{{route="{route}",le="{bound}"}} {number}'
            yield f'gradwire_request_seconds_count{{route="{route}"}} {below[-1]}'
            yield f'gradwire_request_seconds_sum{{route="{route}"}} {cells[_SECONDS]}'

    def text(self) -> str:
        return "\n".join(self._lines()) + "\n"
