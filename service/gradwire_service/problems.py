"""The service's own errors, and the one place where any error becomes a reply."""

import errno
import json
from http import HTTPStatus
from typing import Any, NamedTuple

from gradwire.errors import DeviceError, GradwireError, LimitError, StoppedError
from gradwire_service.logs import log

Headers = tuple[tuple[bytes, bytes], ...]
JSON_HEADERS: Headers = ((b"content-type", b"application/json"),)


class Reply(NamedTuple):
    status: int
    body: bytes
    headers: Headers = JSON_HEADERS


class Problem(GradwireError):
    status = 422
    headers: Headers = ()


class BadRequest(Problem):
    status, code = 400, "bad_request"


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


class TooSlow(Problem):
    status, code = 408, "too_slow"


class Conflict(Problem):
    status, code = 409, "conflict"


class UnsupportedEncoding(Problem):
    status, code = 415, "unsupported_encoding"


class InvalidFile(Problem):
    code = "invalid_file"


class InvalidField(Problem):
    code = "invalid_field"


class InvalidTensor(Problem):
    code = "invalid_tensor"


class QueueFull(Problem):
    status, code, headers = 429, "queue_full", ((b"retry-after", b"1"),)


class HeadTooLarge(Problem):
    status, code = 431, "headers_too_large"


class InternalError(Problem):
    status, code = 500, "internal_error"


class Damaged(Problem):
    status, code = 500, "damaged_file"


class Unavailable(Problem):
    status, code, headers = 503, "unavailable", ((b"retry-after", b"1"),)


class StoreAway(Unavailable):
    """The database or the object store cannot be reached. Only the log is told the `cause`."""

    def __init__(self, problem: str, cause: str = "") -> None:
        super().__init__(problem, "try again shortly")
        self.cause = f"{problem}: {cause}" if cause else problem


class StorageUnusable(Problem):
    status, code = 503, "storage_unusable"


class DiskFull(Problem):
    status, code = 507, "disk_full"


class DeadlinePassed(Problem):
    status, code = 504, "deadline_passed"


def is_disk_full(error: Exception) -> bool:
    sqlite_code = getattr(getattr(error, "orig", None), "sqlite_errorname", None)
    no_room = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return sqlite_code == "SQLITE_FULL" or getattr(error, "errno", None) in no_room


def _as_ours(error: Exception) -> GradwireError:
    """Our own mistakes go to the log, not to the caller."""
    if isinstance(error, StoppedError):
        return DeadlinePassed("the request was stopped")
    if isinstance(error, StoreAway):
        log.warning("%s", error.cause)
    if isinstance(error, GradwireError):
        return error
    if isinstance(error, MemoryError):
        return LimitError("the server ran out of memory", "use smaller tensors")
    if is_disk_full(error):
        return DiskFull(
            "the disk is full, and nothing was stored", "delete versions or datasets, or add space"
        )
    log.error("a request failed", exc_info=error)
    return InternalError("the server failed on this request", "report it, with the request")


def details_of(error: Exception) -> dict[str, Any]:
    """Give RFC 9457 problem details."""
    error = _as_ours(error)
    status = (
        error.status
        if isinstance(error, Problem)
        else 503
        if isinstance(error, DeviceError)
        else 413
        if isinstance(error, LimitError)
        else 422
    )
    return {
        "type": "about:blank",
        "title": HTTPStatus(status).phrase,
        "status": status,
        "detail": str(error),
        "code": error.code,
        **({"line": error.origin.line} if error.origin.line else {}),
    }


def problem_reply(error: Exception, path: str = "") -> Reply:
    details, headers = details_of(error), error.headers if isinstance(error, Problem) else ()
    if f"{path}/".startswith("/v2/"):  # The Open Inference Protocol has its own form, and no 422.
        status = 400 if details["status"] == 422 else details["status"]
        return Reply(
            status, json.dumps({"error": details["detail"]}).encode(), JSON_HEADERS + headers
        )
    content_type = (b"content-type", b"application/problem+json")
    return Reply(details["status"], json.dumps(details).encode(), (content_type, *headers))
