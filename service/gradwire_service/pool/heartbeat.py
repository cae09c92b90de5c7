"""What a child tells the supervisor, several times a second, to show that it is not hung."""

import contextlib
import socket
import struct
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from gradwire_service import logs
from gradwire_service.board import Board
from gradwire_service.pool import children
from gradwire_service.settings import Settings

HEARTBEAT_SECONDS = 0.25
_FORMAT = struct.Struct("2i")


class Beat(NamedTuple):
    connections: int = 0
    models_with_jobs: int = 0

    @classmethod
    def receive(cls, channel: socket.socket) -> "Beat":
        return cls(*_FORMAT.unpack(channel.recv(_FORMAT.size)))


class Heartbeat:
    def __init__(self, descriptor: int) -> None:
        self.channel = socket.socket(fileno=descriptor)
        self.channel.setblocking(False)

    def send(self, beat: Beat) -> None:
        with contextlib.suppress(OSError):
            self.channel.send(_FORMAT.pack(*beat))

    def keep_beating(self, chore: Callable[[], None]) -> None:
        def beat() -> None:
            while True:
                self.send(Beat())
                chore()
                time.sleep(HEARTBEAT_SECONDS)

        threading.Thread(target=beat, daemon=True).start()


def join_supervisor() -> tuple[Settings, Heartbeat, Board]:
    """The first thing that a supervised process does."""
    settings, channel, board, row = next(children.messages_from_parent())
    logs.set_up(settings.log)
    return settings, Heartbeat(channel), Board(board, row)
