"""A worker process: uvicorn, on the connections that the supervisor hands it."""

import asyncio
import contextlib
import gc
import socket
import sys
from typing import Any

import uvicorn
from sqlalchemy.exc import DBAPIError

from gradwire.errors import DeviceError, GradwireError
from gradwire_service.api.front import Front
from gradwire_service.board import CONNECTIONS
from gradwire_service.housekeeping import Housekeeping
from gradwire_service.http.connection import Connection
from gradwire_service.logs import log
from gradwire_service.pool.cores import CoreShare
from gradwire_service.pool.heartbeat import HEARTBEAT_SECONDS, Beat, Heartbeat, join_supervisor
from gradwire_service.runtime import Runtime


class _Server(uvicorn.Server):
    def __init__(self, front: Front, heartbeat: Heartbeat) -> None:
        config = uvicorn.Config(
            front.api,
            loop="uvloop",
            ws="none",
            lifespan="off",
            log_config=None,
            server_header=False,
        )
        super().__init__(config)
        self._front, self._runtime, self._heartbeat = front, front.runtime, heartbeat
        self._housekeeping = Housekeeping(front.runtime)
        self._cores = CoreShare(front.runtime.settings, front.runtime.board)
        self._arriving: set[asyncio.Task[Any]] = set()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        asyncio.get_running_loop().add_reader(self._heartbeat.channel, self._take_connections)
        self._housekeeping.start()
        self._beat()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._runtime.is_draining = True
        self._take_connections()
        await asyncio.gather(*self._arriving)
        await super().shutdown(sockets)

    def _beat(self) -> None:
        """This runs on the event loop, so that a hung loop goes quiet."""
        asyncio.get_running_loop().call_later(HEARTBEAT_SECONDS, self._beat)
        self.should_exit |= self._runtime.plans.backend.is_lost
        connections: list[Any] = list(self.server_state.connections)
        self._runtime.board.mine[CONNECTIONS] = len(connections)
        self._heartbeat.send(
            Beat(len(connections) + len(self._arriving), self._housekeeping.models_with_jobs)
        )
        self._cores.update()
        self._front.replays.find(None)  # Lets go of a deleted model, though no request comes.
        for connection in connections:
            connection.tick(HEARTBEAT_SECONDS)

    async def _adopt(self, descriptor: int) -> None:
        with contextlib.suppress(OSError):  # The client has gone already.
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: Connection(self._front, self.server_state), socket.socket(fileno=descriptor)
            )

    def _take_connections(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                for descriptor in socket.recv_fds(self._heartbeat.channel, 1, 1)[1]:
                    task = asyncio.create_task(self._adopt(descriptor))
                    self._arriving.add(task)
                    task.add_done_callback(self._arriving.discard)


def main() -> None:
    settings, heartbeat, board = join_supervisor()
    try:
        runtime = Runtime(settings, board)
    except DeviceError as error:
        log.error("%s", error)
        sys.exit(1)
    except (OSError, DBAPIError, GradwireError) as error:
        log.error("cannot use %s: %s", settings.stores, getattr(error, "orig", error))
        sys.exit(1)
    sys.setswitchinterval(0.001)  # How long a busy compute thread may keep the loop waiting.
    server = _Server(Front(runtime), heartbeat)
    gc.freeze()
    server.run()
