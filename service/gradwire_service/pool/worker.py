"""A worker process: uvicorn, on the connections that the supervisor hands it."""

import asyncio
import contextlib
import gc
import socket
import sys
from typing import Any

import uvicorn
from sqlalchemy.exc import DBAPIError

from gradwire.errors import GradwireError
from gradwire_service.api.app import App
from gradwire_service.housekeeping import Housekeeping
from gradwire_service.pool import children
from gradwire_service.pool.heartbeat import HEARTBEAT_SECONDS, Beat, Heartbeat
from gradwire_service.runtime import Runtime


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, runtime: Runtime, heartbeat: Heartbeat) -> None:
        super().__init__(config)
        self._runtime, self._heartbeat, self._channel = runtime, heartbeat, heartbeat.channel
        self._housekeeping = Housekeeping(runtime)
        self._arriving: set[asyncio.Task[Any]] = set()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        asyncio.get_running_loop().add_reader(self._channel, self._take_connections)
        self._beat()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._runtime.is_draining = True
        await super().shutdown(sockets)

    def _beat(self) -> None:
        """This runs on the event loop, so that a hung loop goes quiet."""
        connections = len(self.server_state.connections) + len(self._arriving)
        self._heartbeat.send(Beat(connections, self._housekeeping.models_with_jobs))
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
    children.set_up_logging()
    try:
        runtime = Runtime(settings)
    except (OSError, DBAPIError, GradwireError) as error:
        cause = getattr(error, "orig", error)
        sys.exit(f"gradwire: cannot use the data directory {settings.data_dir}: {cause}")
    sys.setswitchinterval(0.001)  # How long a busy compute thread may keep the loop waiting.
    config = uvicorn.Config(
        App(runtime),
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
    _Server(config, runtime, Heartbeat(descriptor)).run()


if __name__ == "__main__":
    main()
