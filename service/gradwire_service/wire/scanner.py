"""Native code that cuts the tensors' numbers out of a body, and leaves a small envelope.

Each list that is an object's value, and each string under "b64", becomes the token NaN in the
envelope and a row in two tables, of spans and of shapes. Nothing here checks the grammar: the
envelope is parsed as JSON, and so is any span that the native number reader does not take.
"""

from gradwire.native import objects
from gradwire.native.builder import Function, Loop, Module, Variable
from gradwire.native.values import I64, POINTER, U8, U32, Value

PADDING = bytes(64)  # Follows every body, so that vectors may read past its end.
MOST_AXES = 9
SHAPE_WORDS = 1 + MOST_AXES  # The rank, then the sizes. A span has a start and an end.
TEXT, UNKNOWN_RANK = -1, 0
_MOST_SPANS = 512
_LARGEST_ENVELOPE = 128 << 10
_LANES = 64
_FIELDS_THAT_ARE_NOT_TENSORS = (b"shape", b"axis", b"betas", b"hidden")


def _is_any(byte: Value, characters: bytes) -> Value:
    found = byte.eq(characters[0])
    for character in characters[1:]:
        found = found | byte.eq(character)
    return found


class _Scanner:
    def __init__(self, module: Module) -> None:
        self.function = function = objects.builtin_function(module)
        args = function.parameters[1]
        body = objects.item(args, 0)
        self.text = objects.bytes_data(body)
        self.end = function.call("PyBytes_Size", I64, body) - len(PADDING)
        self.most_depth = objects.integer(objects.item(args, 1))
        self.envelope = function.array(U8, _LARGEST_ENVELOPE)
        self.spans = function.array(I64, (_MOST_SPANS + 1) * 2)
        self.shapes = function.array(I64, (_MOST_SPANS + 1) * SHAPE_WORDS)
        self.at, self.copied, self.written, self.count, self.depth, self.key = (
            Variable(function.index(0)) for _ in range(6)
        )
        self.gave_up = Variable(function.index(0).ne(0))

    def byte(self, position: Value) -> Value:
        return self.text.offset(position).load(U8)

    def skip_space(self, position: Value) -> Value:
        at = Variable(position)
        with self.function.forever() as loop:
            loop.exit_if(~_is_any(self.byte(at.get()), b" \n\r\t"))
            at.set(at.get() + 1)
        return at.get()

    def closing_quote(self, opening: Value) -> Value:
        at = Variable(opening + 1)
        with self.function.forever() as loop:
            loop.exit_if(at.get() >= self.end)
            found = _is_any(self.text.offset(at.get()).load(U8, _LANES), b'"\\').mask()
            with self.function.when(found.eq(0)):  # So that the next load need not wait for this.
                at.set(at.get() + _LANES)
                loop.repeat_if(found.eq(0))
            at.set(at.get() + found.trailing_zeros().to(I64))
            loop.exit_if(self.byte(at.get()).eq(ord('"')))
            at.set(at.get() + 2)
        return at.get().at_most(self.end)

    def key_is(self, name: bytes) -> Value:
        quoted = (b'"' + name + b'"')[:8]  # A longer key is known by its start.
        word = self.text.offset(self.key.get()).load(I64) & (1 << 8 * len(quoted)) - 1
        return word.eq(int.from_bytes(quoted, "little"))

    def check_depth(self, depth: Value) -> None:
        with self.function.when(depth > self.most_depth, rare=True):
            self.function.finish(objects.new_integer(depth))

    def copy_up_to(self, position: Value, suffix: bytes) -> None:
        function, size = self.function, position - self.copied.get()
        fits = self.written.get() + size + 4 <= _LARGEST_ENVELOPE
        self.gave_up.set(self.gave_up.get() | ~fits)
        with function.when(fits):
            target = self.envelope.offset(self.written.get())
            function.call("memcpy", POINTER, target, self.text.offset(self.copied.get()), size)
            target.offset(size).store(function.constant(U32, int.from_bytes(suffix, "little")))
            self.written.set(self.written.get() + size + len(suffix))

    def shape(self) -> Value:
        return self.shapes.offset(self.count.get() * SHAPE_WORDS, I64)

    def fresh_shape(self) -> Value:
        """Unused sizes are zero, so that equal shapes are equal bytes."""
        self.shape().store(self.function.constant(I64, 0, SHAPE_WORDS))
        return self.shape()

    def cut(self, start: Value, stop: Value, rank: Value, loop: Loop) -> None:
        self.shape().store(rank)
        for word, value in enumerate((start, stop)):
            self.spans.offset(self.count.get() * 2 + word, I64).store(value)
        self.copy_up_to(start, b"NaN ")
        self.gave_up.set(self.gave_up.get() | self.count.get().eq(_MOST_SPANS))
        self.count.set((self.count.get() + 1).at_most(_MOST_SPANS))
        self.copied.set(stop)
        self.at.set(stop)
        loop.repeat_if(stop.eq(stop))

    def try_list(self, start: Value, outer: Loop) -> None:
        """Find where a list ends, and take its shape from its first rows."""
        function, sizes = self.function, self.fresh_shape().offset(1, I64)
        at, depth, rank = Variable(start), Variable(function.index(0)), Variable(function.index(0))
        deepest_open = Variable(function.index(0))  # Of the first lists, whose commas still count.
        with function.forever() as loop:
            loop.exit_if(at.get() >= self.end)
            chunk = self.text.offset(at.get()).load(U8, _LANES)
            marks = (_is_any(chunk | 0x20, b"{}") | chunk.eq(ord('"'))).mask()  # Brackets too.
            commas = (chunk.eq(ord(",")).mask() & (marks - 1) & ~marks).intrinsic("ctpop").to(I64)
            with function.when(
                depth.get().eq(deepest_open.get()) & ((depth.get() - 1).to(U32) < MOST_AXES)
            ):
                size = sizes.offset(depth.get() - 1, I64)
                size.store(size.load(I64) + commas)
            with function.when(marks.eq(0)):
                at.set(at.get() + _LANES)
                loop.repeat_if(marks.eq(0))
            position = at.get() + marks.trailing_zeros().to(I64)
            mark = self.byte(position)
            at.set(position + 1)
            loop.exit_if(_is_any(mark, b"{}"))
            with function.when(mark.eq(ord('"'))):
                closing = self.closing_quote(position)
                # A list of names is no tensor; "NaN" and "Infinity" are numbers.
                loop.exit_if(
                    ~_is_any(self.byte(position + 1), b"NI-")
                    | ~_is_any(self.byte(closing - 1), b"Ny")
                )
                at.set(closing + 1)
            with function.when(mark.eq(ord("["))):
                is_first = depth.get().eq(rank.get()) & depth.get().eq(deepest_open.get())
                depth.set(depth.get() + 1)
                self.check_depth(self.depth.get() + depth.get())
                with function.when(is_first):
                    rank.set(depth.get())
                    deepest_open.set(depth.get())
                    sizes.offset(depth.get().at_most(MOST_AXES) - 1, I64).store(function.index(1))
            with function.when(mark.eq(ord("]"))):
                depth.set(depth.get() - 1)
                deepest_open.set(deepest_open.get().at_most(depth.get()))
                with function.when(depth.get().eq(0)):
                    known = (rank.get() <= MOST_AXES).choose(rank.get(), UNKNOWN_RANK)
                    self.cut(start, at.get(), known, outer)

    def try_records(self, start: Value, outer: Loop) -> None:
        """Cut out a list of objects whole."""
        function = self.function
        at, depth = Variable(start), Variable(function.index(0))
        with function.forever() as loop:
            loop.exit_if(at.get() >= self.end)
            byte = self.byte(at.get())
            with function.when(byte.eq(ord('"'))):
                at.set(self.closing_quote(at.get()))
            at.set(at.get() + 1)
            depth.set(depth.get() + _is_any(byte, b"[{").to(I64) - _is_any(byte, b"]}").to(I64))
            self.check_depth(self.depth.get() + depth.get())
            with function.when(depth.get().eq(0)):
                self.cut(start, at.get(), function.index(UNKNOWN_RANK), outer)

    def emit(self) -> Function:
        function = self.function
        with function.forever() as loop:
            at = self.at.get()
            loop.exit_if(at >= self.end)
            byte = self.byte(at)
            self.at.set(at + 1)
            self.depth.set(
                self.depth.get() + _is_any(byte, b"[{").to(I64) - _is_any(byte, b"]}").to(I64)
            )
            self.depth.set(self.depth.get().at_least(0))
            self.check_depth(self.depth.get())
            # A bare NaN or Infinity in the envelope could be taken for a span.
            self.gave_up.set(self.gave_up.get() | _is_any(byte, b"NI"))
            with function.when(byte.eq(ord('"'))):
                self.key.set(at)
                self.at.set(self.closing_quote(at) + 1)
            loop.repeat_if(byte.ne(ord(":")))
            start = self.skip_space(at + 1)
            first = self.byte(start)
            with function.when(first.eq(ord('"')) & self.key_is(b"b64")):
                stop = (self.closing_quote(start) + 1).at_most(self.end)
                self.fresh_shape().offset(1, I64).store(stop - start)
                self.cut(start, stop, function.index(TEXT), loop)
            loop.repeat_if(first.ne(ord("[")) | self.byte(self.skip_space(start + 1)).eq(ord("]")))
            for name in _FIELDS_THAT_ARE_NOT_TENSORS:
                loop.repeat_if(self.key_is(name))
            is_object = self.byte(self.skip_space(start + 1)).eq(ord("{"))
            with function.when(is_object & self.key_is(b"records")):
                self.try_records(start, loop)
            self.try_list(start, loop)
        self.copy_up_to(self.end, b"")
        with function.when(self.gave_up.get(), rare=True):
            function.finish(objects.none(function))
        parts = (
            (self.envelope, self.written.get()),
            (self.spans, self.count.get() * 16),
            (self.shapes, self.count.get() * (8 * SHAPE_WORDS)),
        )
        result = function.call("PyTuple_New", POINTER, function.index(len(parts)))
        for position, part in enumerate(parts):
            content = function.call("PyBytes_FromStringAndSize", POINTER, *part)
            objects.tuple_items(result).offset(position, POINTER).store(content)
        function.finish(result)
        return function


def scan_function(module: Module) -> Function:
    """`scan(padded_body, most_depth)` gives (envelope, spans, shapes) as bytes.

    It gives None for a body that must be parsed whole, and a depth that is past the most.
    """
    return _Scanner(module).emit()
