"""The bytes that a connection has received, and a request's body as it comes out of them."""

import asyncio
import itertools
import re
import zlib
from collections.abc import AsyncIterator

from gradwire_service.http.head import MOST_HEAD_BYTES, Head
from gradwire_service.problems import BadRequest, UnsupportedEncoding

_CHUNK_LINE = re.compile(rb"([0-9a-fA-F]{1,15})(;[^\r\n]*)?")
_PIECE_BYTES = 1 << 20


class Inbox:
    def __init__(self, transport: asyncio.ReadTransport) -> None:
        self._transport = transport
        self.chunks: list[bytes] = []
        self.size = 0
        self.is_awaited = False  # A body is being read, and the client is the one who is slow.
        self.is_closed = False
        self.changed = asyncio.Event()
        self._start = 0  # How much of the first chunk has been read.

    def take_all(self) -> bytes:
        data = b"".join(self.chunks)[self._start :]
        self.chunks, self.size, self._start = [], 0, 0
        return data

    def put_back(self, data: bytes) -> None:
        self.chunks, self.size = [data] if data else [], len(data)

    async def _more(self) -> None:
        if self.is_closed:
            raise BadRequest("the body was cut short")
        self._transport.resume_reading()
        self.changed.clear()
        self.is_awaited = True
        await self.changed.wait()
        self.is_awaited = False

    async def read(self, most: int) -> bytes:
        while not self.size:
            await self._more()
        data = self.chunks[0][self._start : self._start + most]
        self._start, self.size = self._start + len(data), self.size - len(data)
        if self._start == len(self.chunks[0]):
            self.chunks, self._start = self.chunks[1:], 0
        return data

    async def read_line(self) -> bytes:
        while not self.size or (end := self.chunks[0].find(b"\r\n", self._start)) < 0:
            if len(self.chunks) > 1:
                self.put_back(self.take_all())
            elif self.size > MOST_HEAD_BYTES:
                raise BadRequest("a line of the chunked body is too long")
            else:
                await self._more()
        return (await self.read(end + 2 - self._start))[:-2]


class Body:
    """Gives a body's pieces, with the chunking and any compression undone."""

    def __init__(self, inbox: Inbox, head: Head) -> None:
        self._inbox, self._head = inbox, head
        self.is_read = head.length == 0

    async def _exactly(self, size: int) -> AsyncIterator[bytes]:
        while size:
            piece = await self._inbox.read(size)
            size -= len(piece)
            yield piece

    async def _sent(self) -> AsyncIterator[bytes]:
        if self._head.length is not None:
            async for piece in self._exactly(self._head.length):
                yield piece
        else:
            async for piece in self._unchunked():
                yield piece
        self.is_read = True

    async def _unchunked(self) -> AsyncIterator[bytes]:
        inbox, gathered = self._inbox, bytearray()  # Tiny chunks would each cost an object.
        for count in itertools.count(1):
            if not (line := _CHUNK_LINE.fullmatch(await inbox.read_line())):
                raise BadRequest("a chunk of the body has no valid size")
            if not (size := int(line[1], 16)):
                break
            async for piece in self._exactly(size):
                gathered += piece
                if len(gathered) >= _PIECE_BYTES // 16:
                    yield bytes(gathered)
                    gathered.clear()
            if await inbox.read_line():
                raise BadRequest("a chunk of the body is longer than it says")
            if count % 256 == 0:
                await asyncio.sleep(0)
        for _ in range(100):  # Trailers are ignored.
            if not await inbox.read_line():
                yield bytes(gathered)
                return
        raise BadRequest("the body has too many trailers")

    async def pieces(self) -> AsyncIterator[bytes]:
        coding = self._head.headers.get(b"content-encoding", b"identity").lower()
        if coding not in (b"identity", b"gzip", b"deflate"):
            raise UnsupportedEncoding(
                "the body's Content-Encoding is not known", "use gzip or deflate"
            )
        inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # Either kind of header.
        async for piece in self._sent():
            if coding == b"identity":
                yield piece
                continue
            try:
                # A piece at a time, so that the reader's limit is met before the memory is taken.
                while inflated := inflater.decompress(piece, _PIECE_BYTES):
                    yield inflated
                    piece = inflater.unconsumed_tail
                    await asyncio.sleep(0)
            except zlib.error:
                break
            if inflater.unused_data:
                break
        if coding != b"identity" and not (self.is_read and inflater.eof):
            raise BadRequest(
                f"the body is not one whole {coding.decode()} stream", "compress it again"
            )
