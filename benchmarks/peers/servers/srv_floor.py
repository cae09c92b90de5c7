"""Floors: a bare ASGI app, or an empty FastAPI route. Neither looks at the body."""

import os
import sys

import uvicorn

if sys.argv[1] == "asgi":
    HEADERS = [(b"content-type", b"application/json"), (b"content-length", b"2")]

    async def app(scope, receive, send):
        if scope["type"] != "http":
            return
        while (await receive()).get("more_body"):
            pass
        await send({"type": "http.response.start", "status": 200, "headers": HEADERS})
        await send({"type": "http.response.body", "body": b"{}"})
else:
    from fastapi import FastAPI

    app = FastAPI()

    @app.post("/forward")
    async def forward():
        return {}


uvicorn.run(
    app,
    host="127.0.0.1",
    port=int(os.environ["PEER_PORT"]),
    loop="uvloop",
    http="httptools",
    access_log=False,
    log_level="warning",
)
