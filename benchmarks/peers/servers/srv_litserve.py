"""LitServe with its ZeroMQ queue. The worker gets bytes for orjson, so no list is pickled."""

from typing import Annotated

import engine
import litserve as ls
import orjson
from fastapi import Depends, Request, Response


async def raw(request: Request):
    return await request.body()


class API(ls.LitAPI):
    def setup(self, device):
        self.forward = engine.load()

    def decode_request(self, request: Annotated[bytes, Depends(raw)]):
        t = orjson.loads(request)
        return engine.array(t["data"], t["shape"])

    def batch(self, xs):
        return xs

    def predict(self, x):
        return engine.batched(self.forward, x) if engine.BATCH else self.forward(x)

    def unbatch(self, ys):
        return ys

    def encode_response(self, y):
        body = orjson.dumps(
            {"shape": y.shape, "data": y.ravel()}, option=orjson.OPT_SERIALIZE_NUMPY
        )
        return Response(body, media_type="application/json")


if __name__ == "__main__":
    api = API(
        api_path="/forward",
        max_batch_size=engine.BATCH or 1,
        batch_timeout=0.001 if engine.BATCH else 0,
    )
    ls.LitServer(api, accelerator="cpu", devices=1, fast_queue=True).run(
        host="127.0.0.1",
        port=engine.PORT,
        log_level="warning",
        generate_client_file=False,
        access_log=False,
    )
