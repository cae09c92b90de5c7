"""A worker process: uvicorn, on the connections that the supervisor hands it."""

import asyncio
import contextlib
import gc
import logging
import socket
import sys
from typing import Any

import uvicorn

from gradwire_service.api.app import App
from gradwire_service.pool import children
from gradwire_service.pool.supervisor import HEARTBEAT_SECONDS
from gradwire_service.runtime import Runtime


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, channel: socket.socket) -> None:
        super().__init__(config)
        self._channel = channel
        self._arriving: set[asyncio.Task[Any]] = set()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        self._channel.setblocking(False)
        asyncio.get_running_loop().add_reader(self._channel, self._take_connections)
        self._beat()

    def _beat(self) -> None:
        """This runs on the event loop, so that a hung loop goes quiet."""
        with contextlib.suppress(OSError):
            self._channel.send(b"%d" % (len(self.server_state.connections) + len(self._arriving)))
        asyncio.get_running_loop().call_later(HEARTBEAT_SECONDS, self._beat)

    def _protocol(self) -> asyncio.Protocol:
        make: Any = self.config.http_protocol_class
        protocol: asyncio.Protocol = make(self.config, self.server_state, {})
        return protocol

    async def _adopt(self, descriptor: int) -> None:
        with contextlib.suppress(OSError):  # The client has gone already.
            connection = socket.socket(fileno=descriptor)
            await asyncio.get_running_loop().connect_accepted_socket(self._protocol, connection)

    def _take_connections(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                for descriptor in socket.recv_fds(self._channel, 1, 1)[1]:
                    task = asyncio.create_task(self._adopt(descriptor))
                    self._arriving.add(task)
                    task.add_done_callback(self._arriving.discard)


def main() -> None:
    settings, descriptor = next(children.messages_from_parent())
    logging.basicConfig(level=logging.WARNING, format="gradwire: %(message)s")
    sys.setswitchinterval(0.001)  # How long a busy compute thread may keep the loop waiting.
    config = uvicorn.Config(
        App(Runtime(settings)),
        loop="uvloop",
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,  # Longer than proxies and client pools keep a connection idle.
    )
    gc.freeze()
    _Server(config, socket.socket(fileno=descriptor)).run()


if __name__ == "__main__":
    main()
