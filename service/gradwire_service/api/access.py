"""Who may call: holders of the key, or on a keyless server only programs on this machine."""

import functools
import hmac
from collections.abc import Mapping
from urllib.parse import urlsplit

from gradwire_service.problems import Forbidden, Unauthorized
from gradwire_service.settings import Settings, is_loopback

OPEN_PATHS = frozenset({"/healthz", "/readyz", "/openapi.json", "/docs"})


@functools.lru_cache(64)
def _is_local(host: bytes, origin: bytes | None) -> bool:
    """A web page must not reach loopback, from its own origin or by pointing its name here."""
    try:
        name = urlsplit("//" + host.decode()).hostname
    except ValueError:
        return False
    return is_loopback(name or "") and (origin is None or origin.partition(b"://")[2] == host)


def check_access(settings: Settings, path: str, headers: Mapping[bytes, bytes]) -> None:
    if settings.api_key is None:
        if not _is_local(headers.get(b"host", b"localhost"), headers.get(b"origin")):
            raise Forbidden(
                "a server with no API key answers only its own origin, at localhost",
                "call it at 127.0.0.1, or start it with --api-key",
            )
    elif path not in OPEN_PATHS:
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        expected = settings.api_key.get_secret_value().encode()
        if not (hmac.compare_digest(key.strip(), expected) and scheme.lower() == b"bearer"):
            raise Unauthorized(
                "the request has no valid API key", "send Authorization: Bearer <key>"
            )
