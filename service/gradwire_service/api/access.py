"""Who may call: holders of a key, or on a keyless server only programs on this machine."""

import hmac
import re
from collections.abc import Mapping
from urllib.parse import urlsplit

from pydantic import SecretStr

from gradwire_service.console import CONSOLE_PATHS
from gradwire_service.http.head import Head
from gradwire_service.problems import Forbidden, Unauthorized
from gradwire_service.settings import Settings, is_loopback

_PROBES = ("/healthz", "/readyz", "/v2/health/live", "/v2/health/ready")
OPEN_PATHS = frozenset({*_PROBES, "/openapi.json", *CONSOLE_PATHS})
_FOR_PREDICT_KEYS = re.compile(
    r"POST /v1/models/[^/]+/predict|GET /metrics"
    r"|GET /v2(/|/models/.+)?|POST /v2/models/.+/infer"
)


def _matches(given: bytes, keys: SecretStr | None) -> bool:
    """Every key is compared, in constant time."""
    each = keys.get_secret_value().split(",") if keys else []
    return sum(hmac.compare_digest(given, key.strip().encode()) for key in each) > 0


def _is_allowed(origin: bytes, settings: Settings) -> bool:
    allowed = {one.strip().rstrip("/") for one in settings.cors_origins.split(",")} - {""}
    return "*" in allowed or origin.decode("latin-1") in allowed


def _check_is_local(headers: Mapping[bytes, bytes], settings: Settings) -> None:
    """A web page must not reach loopback, from its own origin or by pointing its name here."""
    host, origin = headers.get(b"host", b"localhost"), headers.get(b"origin")
    try:
        name = urlsplit("//" + host.decode()).hostname
    except ValueError:
        name = None
    is_foreign = (
        origin is not None
        and origin.partition(b"://")[2] != host
        and not _is_allowed(origin, settings)
    )
    if is_foreign or not is_loopback(name or ""):
        raise Forbidden(
            "a server with no API key answers only its own origin, at localhost",
            "call it at 127.0.0.1, or start it with --api-key or --cors-origins",
        )


def only_predicts(settings: Settings, head: Head) -> bool:
    """Refuse a caller who may not make this request, and tell whether it has a predict-only key."""
    if settings.api_key is None:
        _check_is_local(head.headers, settings)
        return False
    if head.path in OPEN_PATHS:
        return False
    scheme, _, key = head.headers.get(b"authorization", b"").partition(b" ")
    is_full, is_limited = (
        _matches(key.strip(), keys) for keys in (settings.api_key, settings.predict_key)
    )
    if scheme.lower() != b"bearer" or not (is_full or is_limited):
        raise Unauthorized("the request has no valid API key", "send Authorization: Bearer <key>")
    if not is_full and not _FOR_PREDICT_KEYS.fullmatch(f"{head.method} {head.path}"):
        raise Forbidden("this key may only predict", "use a full key")
    return not is_full


def cors_headers(settings: Settings, head: Head) -> bytes:
    """Give the header lines that let a configured origin's page read the reply."""
    origin = head.headers.get(b"origin")
    if origin is None or not _is_allowed(origin, settings):
        return b"vary: origin\r\n" if settings.cors_origins else b""
    lines = b"vary: origin\r\naccess-control-allow-origin: %b\r\n" % origin
    if head.method != "OPTIONS":
        return lines + b"access-control-expose-headers: *\r\n"
    return lines + (
        b"access-control-allow-methods: GET, POST, PUT, DELETE\r\n"
        b"access-control-allow-headers: authorization, *\r\naccess-control-max-age: 600\r\n"
    )
