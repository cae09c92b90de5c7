"""Declares a route with a JSON body once, for both the server and the OpenAPI spec."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeAlias, TypeVar
from urllib.parse import parse_qsl

from fastapi.params import Header
from pydantic import BaseModel, ValidationError, create_model
from starlette.routing import compile_path

from gradwire_service.problems import InvalidField, Reply
from gradwire_service.replay.transcript import JsonTranscript, Transcript
from gradwire_service.runtime import Call, Run, Runtime
from gradwire_service.wire.decode import Numbers, field_problem
from gradwire_service.wire.encode import encode
from gradwire_service.wire.fields import Request

_LONGEST_HEADER = 255
# Gives all of a body but its numbers, or None, and what it found on the way.
Outliner: TypeAlias = Callable[[bytes], tuple[Hashable, Any]]
Handler = TypeVar("Handler", bound=Callable[..., dict[str, Any]])


class Route:
    """A handler takes `request` and `call`, then what the path, the query and the headers give."""

    def __init__(
        self,
        method: str,
        path: str,
        handler: Callable[..., dict[str, Any]],
        reply: type[BaseModel],
        spec: dict[str, Any],
    ) -> None:
        self.method, self.path, self.handler, self.reply = method, path, handler, reply
        self.spec = spec
        self.status: int = spec.get("status_code", 200)
        self.pattern = compile_path(path)[0]
        body, _, *others = inspect.signature(handler).parameters.values()
        self.parameters = [body, *others]
        self.request: type[Request] = body.annotation
        fields: dict[str, Any] = {
            one.name: (one.annotation, ... if one.default is one.empty else one.default)
            for one in others
        }
        self._arguments = create_model("Arguments", **fields, __config__={"extra": "forbid"})
        self.header_names = {
            one.name: one.name.replace("_", "-").encode()
            for one in others
            if any(isinstance(note, Header) for note in getattr(one.annotation, "__metadata__", ()))
        }

    def arguments(self, in_path: Mapping[str, str], query: bytes) -> dict[str, Any]:
        try:
            given = dict(parse_qsl(query.decode("latin-1"))) | dict(in_path)
            return dict(self._arguments.model_validate(given))
        except ValidationError as error:
            raise field_problem(error.errors()[0], self._arguments.model_fields) from None

    def header_arguments(self, headers: Mapping[bytes, bytes]) -> dict[str, str]:
        given = {
            name: headers[key].decode("latin-1")
            for name, key in self.header_names.items()
            if key in headers
        }
        for name in (name for name, value in given.items() if len(value) > _LONGEST_HEADER):
            raise InvalidField(
                f"the header {self.header_names[name].decode()} is too long",
                f"keep it to {_LONGEST_HEADER} characters",
            )
        return given

    # A route of another protocol has its own forms of the next four. A body ends in PADDING.

    def outliner(self, runtime: Runtime, headers: Mapping[bytes, bytes]) -> Outliner:
        return runtime.decoder.outline

    def decode(
        self, call: Call, body: bytes, scanned: Any, headers: Mapping[bytes, bytes]
    ) -> tuple[Any, Numbers]:
        return call.runtime.decoder.decode(self.request, body, call.reserve, scanned)

    def encode(
        self, content: dict[str, Any], request: Any, call: Call, headers: Mapping[bytes, bytes]
    ) -> Reply:
        text = encode(content, _wants_b64(request), call.runtime.codec, call.reserve)
        return Reply(call.status or self.status, text)

    def transcript(
        self, content: dict[str, Any], request: Any, call: Call, scanned: Any, run: Run
    ) -> Transcript:
        return JsonTranscript(run, call, content, _wants_b64(request))


def _wants_b64(request: Any) -> bool:
    return getattr(request, "encoding", None) == "b64"


class Routes(list[Route]):
    def add(
        self, method: str, path: str, reply: type[BaseModel], **spec: Any
    ) -> Callable[[Handler], Handler]:
        """The handler's name is the operation's id, and its docstring the description.

        `spec` is for FastAPI.
        """

        def declare(handler: Handler) -> Handler:
            self.append(Route(method, path, handler, reply, spec))
            return handler

        return declare

    def post(
        self, path: str, reply: type[BaseModel], **options: Any
    ) -> Callable[[Handler], Handler]:
        return self.add("POST", path, reply, **options)

    def put(
        self, path: str, reply: type[BaseModel], **options: Any
    ) -> Callable[[Handler], Handler]:
        return self.add("PUT", path, reply, **options)
