"""Serves the console and the API reference. They are fixed files, so they need no key."""

from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, Request, Response

_FOLDER = files(__name__) / "static"
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
CONSOLE_PATHS = {"/": "index.html", "/docs": "docs.html"} | {
    f"/console/{file.name}": file.name for file in _FOLDER.iterdir()
}
_HEADERS = {
    # Nothing comes from elsewhere, and no string can become markup or code.
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def _page(request: Request) -> Response:
    name = CONSOLE_PATHS[request.scope["path"]]
    return Response((_FOLDER / name).read_bytes(), 200, _HEADERS, _TYPES[PurePath(name).suffix])


router = APIRouter(include_in_schema=False)
for path in CONSOLE_PATHS:
    router.add_api_route(path, _page)
