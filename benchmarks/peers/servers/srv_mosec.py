"""mosec (Rust front end, Python worker): orjson for JSON, its msgpack mixin for binary."""

import os
import sys

import engine
import numpy as np
import orjson
from mosec import Server, Worker
from mosec.errors import DecodingError
from mosec.mixin import MsgpackMixin


class Base(Worker):
    def __init__(self):
        super().__init__()
        self.model = engine.load()

    def forward(self, req):
        if engine.BATCH:
            return [self.put(y) for y in engine.batched(self.model, [self.get(r) for r in req])]
        return self.put(self.model(self.get(req)))


class Json(Base):
    def deserialize(self, data):
        try:
            return orjson.loads(data)
        except ValueError as e:  # as the stock JSON worker does
            raise DecodingError from e

    def serialize(self, data):
        return orjson.dumps(data, option=orjson.OPT_SERIALIZE_NUMPY)

    def get(self, t):
        return engine.array(t["data"], t["shape"])

    def put(self, y):
        return {"shape": y.shape, "data": y.ravel()}


class Binary(MsgpackMixin, Base):
    def get(self, t):
        return np.frombuffer(t["data"], np.float32).reshape(t["shape"])

    def put(self, y):
        return {"shape": y.shape, "data": y.tobytes()}


if __name__ == "__main__":
    sys.argv[1:] = ["--address", "127.0.0.1", "--port", str(engine.PORT), "--log-level", "error"]
    server = Server()
    server.append_worker(
        Binary if os.environ.get("PEER_BINARY") else Json,
        route="/forward",
        max_batch_size=engine.BATCH or 1,
        max_wait_time=1,
    )
    server.run()
