"""The native code of the team: how a loop's parts are handed out, and how helpers wait.

Each thread has a seat, and each seat a run of neighbouring parts. A thread takes from its own run
first, so that it meets the same memory in every call, and then from the others.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from gradwire.lowering.schedule import ALIGNMENT
from gradwire.native.builder import Function, Module, Variable
from gradwire.native.target import Target
from gradwire.native.values import F64, I32, I64, POINTER, Index, Value

MOST_THREADS = 256
SETTINGS = ("share", "cores", "others", "yields")
_JOB = ("task", "context", "parts", "own_bytes", "threads")
FIELDS = (*SETTINGS, "taken", "helpers", "status", *_JOB)
# In words. A seat's counter has a cache line apart from the state that its helper watches.
_SEAT = {"state": 0, "team": 1, "number": 2, "bell": 4, "next": 16}
_SEAT_WORDS = 32
STATE_WORDS = _SEAT_WORDS * (1 + MOST_THREADS)

_IDLE, _ASLEEP, _INVITED, _WORKING, _AWAITED = range(5)
_SPIN_NANOSECONDS = 50_000  # About what it takes to wake a sleeping thread.
_YIELD_NANOSECONDS = 50_000
_CHUNKS_A_THREAD, _YIELDING_CHUNKS = 8, 32
_CLOCK_MONOTONIC, _SIG_SETMASK, _SIGNAL_SET_WORDS = 1, 2, 16
TASK = [POINTER, I64, I64, POINTER]  # (context, first part, end of the parts, own memory)


def _now(function: Function) -> Value:
    clock = function.array(I64, 2)
    function.call("clock_gettime", I32, function.constant(I32, _CLOCK_MONOTONIC), clock)
    return clock.load(I64) * 10**9 + clock.offset(8).load(I64)


class Yielding:
    """Unless `setting` is 0, a loop offers its core to any thread that waits for it."""

    def __init__(self, setting: Value) -> None:
        self.function, self.is_on = setting.function, setting.ne(0)
        self._due = Variable(self.function.index(0))

    def if_due(self) -> None:
        function = self.function
        with function.when(self.is_on), function.when(_now(function) > self._due.get()):
            function.call("sched_yield", I32)
            self._due.set(_now(function) + _YIELD_NANOSECONDS)


class _Team:
    def __init__(self, state: Value) -> None:
        self.state, self.function = state, state.function

    def field(self, name: str) -> Value:
        return self.state.offset(FIELDS.index(name), I64)

    def seat(self, number: Index, name: str) -> Value:
        return self.state.offset((number + 1) * _SEAT_WORDS + _SEAT[name], I64)

    def free_cores(self) -> Value:
        function, others = self.function, self.field("others").atomic_load(POINTER)
        needed = Variable(function.constant(F64, 0))
        with function.when(others.view(I64).ne(0)):
            count, stride, own = (others.offset(n, I64).load(I64) for n in (1, 2, 3))
            with function.loop(count) as at, function.when(at.ne(own)):
                entry = others.load(POINTER).offset(at * stride).atomic_load(F64)
                needed.set(needed.get() + entry)
        taken = (needed.get() > 0).choose(needed.get().at_most(MOST_THREADS), 0).to(I64)
        return self.field("cores").atomic_load(I64) - taken

    def spin_while(self, place: Value, state: int) -> None:
        """Return when the state has changed, or the time is up."""
        function = self.function
        deadline = _now(function) + _SPIN_NANOSECONDS
        with function.forever() as loop:
            loop.exit_if(place.atomic_load(I64).ne(state) | (_now(function) > deadline))
            if not function.module.target.is_arm:
                function.run("llvm.x86.sse2.pause")

    def wait_while(self, place: Value, state: int, sleeping: int, bell: Value) -> None:
        """Whoever changes the state from `sleeping` must ring the bell."""
        function = self.function
        self.spin_while(place, state)
        with function.when(place.replaces(state, sleeping)), function.forever() as loop:
            loop.exit_if(function.call("sem_wait", I32, bell).eq(0))

    def change(self, place: Value, state: int, sleeping: int, bell: Value) -> None:
        with self.function.when(place.atomic("xchg", state).eq(sleeping)):
            self.function.call("sem_post", I32, bell)

    def make_bell(self, number: Index) -> None:
        zero = self.function.constant(I32, 0)
        self.function.call("sem_init", I32, self.seat(number, "bell"), zero, zero)


def _work(module: Module) -> str:
    """`work(team, seat, own)` does parts until none are left."""
    function = Function(module, [POINTER, I64, POINTER], None)
    state, me, own = function.parameters
    team = _Team(state)
    task, context = (team.field(name).load(POINTER) for name in ("task", "context"))
    parts, threads = (team.field(name).load(I64) for name in ("parts", "threads"))
    yielding = Yielding(team.field("yields").atomic_load(I64))
    chunks = yielding.is_on.choose(function.index(_YIELDING_CHUNKS), _CHUNKS_A_THREAD)
    chunk = (parts / (threads * chunks)).at_least(1)
    with function.loop(me + threads, start=me) as visited:
        seat = (visited < threads).choose(visited, visited - threads)
        end = parts * (seat + 1) / threads
        with function.forever() as loop:
            function.finish_if(team.field("status").atomic_load(I64).ne(0))
            with function.when(me > 0):
                function.finish_if(me >= team.free_cores())
            first = team.seat(seat, "next").atomic("add", chunk)
            loop.exit_if(first >= end)
            status = function.call(task, I32, context, first, (first + chunk).at_most(end), own)
            with function.when(status.ne(0), rare=True):
                team.field("status").atomic("xchg", status.to(I64))
            yielding.if_due()
    function.finish()
    return module.define(function)


def _helper(module: Module, work: str) -> str:
    """A thread's whole life. It is given its seat."""
    function = Function(module, [POINTER], POINTER)
    team = _Team(function.parameters[0].offset(_SEAT["team"], I64).load(POINTER))
    me = function.parameters[0].offset(_SEAT["number"], I64).load(I64)
    place = team.seat(me, "state")
    with function.forever():
        team.wait_while(place, _IDLE, _ASLEEP, team.seat(me, "bell"))
        with function.when(place.replaces(_INVITED, _WORKING)):
            size = team.field("own_bytes").load(I64) + ALIGNMENT
            memory = function.call("malloc", POINTER, size)
            with function.when(memory.view(I64).ne(0)):
                function.run(work, team.state, me, memory.aligned(ALIGNMENT))
            team.change(place, _IDLE, _AWAITED, team.seat(0, "bell"))
            function.run("free", memory)
    return module.define(function)


@contextmanager
def _signals_blocked(function: Function) -> Iterator[None]:
    """A thread that starts in here leaves all signals to Python's threads."""
    every, before = (function.array(I64, _SIGNAL_SET_WORDS) for _ in range(2))
    how = function.constant(I32, _SIG_SETMASK)
    function.call("sigfillset", I32, every)
    function.call("pthread_sigmask", I32, how, every, before)
    yield
    function.call("pthread_sigmask", I32, how, before, every)


def _hire(team: _Team, helper: str, wanted: Value) -> Value:
    """Start helpers until there are `wanted` or the system refuses, and give their number."""
    function, count = team.function, team.field("helpers")
    with function.when(count.load(I64) < wanted, rare=True), _signals_blocked(function):
        team.make_bell(0)
        with function.forever() as loop:
            number = count.load(I64) + 1
            loop.exit_if(number > wanted)
            team.seat(number, "team").store(team.state)
            team.seat(number, "number").store(number)
            team.make_bell(number)
            thread, defaults = function.array(I64, 1), function.constant(POINTER, 0)
            start = function.symbol(helper), team.seat(number, "state")
            loop.exit_if(function.call("pthread_create", I32, thread, defaults, *start).ne(0))
            count.store(number)
    return count.load(I64).at_most(wanted)


def _share(module: Module, work: str, helper: str) -> Function:
    """`share(team, task, context, parts, own, own_bytes)` gives 0 if every part went well."""
    function = Function(module, [POINTER, POINTER, POINTER, I64, POINTER, I64], I32)
    state, task, context, parts, own, own_bytes = function.parameters
    team = _Team(state)
    wanted = team.free_cores().at_most(parts).at_least(1)
    is_cut = (wanted > 1) | team.field("yields").atomic_load(I64).ne(0)
    with function.when(is_cut), function.when(team.field("taken").replaces(0, 1)):
        threads = _hire(team, helper, wanted - 1) + 1
        for name, value in zip(_JOB, (task, context, parts, own_bytes, threads), strict=True):
            team.field(name).store(value)
        team.field("status").store(function.index(0))
        with function.loop(threads) as seat:
            team.seat(seat, "next").store(parts * seat / threads)
        with function.loop(threads, start=1) as seat:
            team.change(team.seat(seat, "state"), _INVITED, _ASLEEP, team.seat(seat, "bell"))
        function.run(work, state, function.index(0), own)
        with function.loop(threads, start=1) as seat:
            place = team.seat(seat, "state")
            with function.when(~place.replaces(_INVITED, _IDLE)):
                team.wait_while(place, _WORKING, _AWAITED, team.seat(0, "bell"))
        status = team.field("status").load(I64)
        team.field("taken").atomic("xchg", 0)
        function.finish(status.to(I32))
    function.finish(function.call(task, I32, context, function.index(0), parts, own))
    return function


def module(target: Target) -> Module:
    result = Module(target)
    work = _work(result)
    result.define(_share(result, work, _helper(result, work)), "share")
    return result


def offer(team: Value, task: str, context: Value, parts: int, own: Value, own_bytes: int) -> Value:
    """Print a plan's call of `task` on all its parts, and give its status. `team` may be null."""
    function = team.function
    status, count = Variable(function.constant(I32, 0)), function.index(parts)
    with function.when(team.view(I64).eq(0)):
        status.set(function.call(task, I32, context, function.index(0), count, own))
    with function.when(team.view(I64).ne(0)):
        share, job = _Team(team).field("share").load(POINTER), (function.symbol(task), context)
        status.set(function.call(share, I32, team, *job, count, own, function.index(own_bytes)))
    return status.get()
