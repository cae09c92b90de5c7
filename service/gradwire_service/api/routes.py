"""Declares a route with a JSON body once, for both the server and the OpenAPI spec."""

import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel

from gradwire_service.api.schemas import Request

Handler = TypeVar("Handler", bound=Callable[..., dict[str, Any]])


@dataclass(frozen=True)
class Route:
    path: str
    handler: Callable[..., dict[str, Any]]  # (request, call)
    request: type[Request]
    reply: type[BaseModel]


class Routes(list[Route]):
    def post(self, path: str, reply: type[BaseModel]) -> Callable[[Handler], Handler]:
        """The handler's name is the operation's id, and its docstring the description."""

        def declare(handler: Handler) -> Handler:
            self.append(Route(path, handler, typing.get_type_hints(handler)["request"], reply))
            return handler

        return declare
