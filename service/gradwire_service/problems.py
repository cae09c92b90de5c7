"""The service's own errors, and the one place where any error becomes a reply."""

import json
import logging
from http import HTTPStatus
from typing import NamedTuple

from gradwire.errors import GradwireError, LimitError, StoppedError

log = logging.getLogger("gradwire")
Headers = tuple[tuple[bytes, bytes], ...]


class Reply(NamedTuple):
    status: int
    body: bytes
    headers: Headers = ((b"content-type", b"application/json"),)


class Problem(GradwireError):
    status = 422
    headers: Headers = ()


class NotJson(Problem):
    status, code = 400, "invalid_json"


class Unauthorized(Problem):
    status, code, headers = 401, "unauthorized", ((b"www-authenticate", b"Bearer"),)


class Forbidden(Problem):
    status, code = 403, "forbidden"


class NotFound(Problem):
    status, code = 404, "not_found"


class WrongMethod(Problem):
    status, code = 405, "method_not_allowed"


class InvalidField(Problem):
    code = "invalid_field"


class InvalidTensor(Problem):
    code = "invalid_tensor"


class QueueFull(Problem):
    status, code, headers = 429, "queue_full", ((b"retry-after", b"1"),)


class InternalError(Problem):
    status, code = 500, "internal_error"


class DeadlinePassed(Problem):
    status, code = 504, "deadline_passed"


def problem_reply(error: Exception) -> Reply:
    """Give RFC 9457 problem details. Our own mistakes go to the log, not to the caller."""
    if isinstance(error, MemoryError):
        error = LimitError("the server ran out of memory", "use smaller tensors")
    if not isinstance(error, GradwireError) or isinstance(error, StoppedError):
        log.error("a request failed", exc_info=error)
        error = InternalError("the server failed on this request", "report it, with the request")
    assert isinstance(error, GradwireError)
    status = (
        error.status
        if isinstance(error, Problem)
        else 413
        if isinstance(error, LimitError)
        else 422
    )
    details = {
        "type": "about:blank",
        "title": HTTPStatus(status).phrase,
        "status": status,
        "detail": str(error),
        "code": error.code,
    }
    if error.origin.line:
        details["line"] = error.origin.line
    headers = error.headers if isinstance(error, Problem) else ()
    content_type = (b"content-type", b"application/problem+json")
    return Reply(status, json.dumps(details).encode(), (content_type, *headers))
