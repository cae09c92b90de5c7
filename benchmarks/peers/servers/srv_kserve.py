"""KServe's ModelServer: V2 (JSON and binary) and V1 (free-form JSON), gRPC and logs off."""

import logging

import engine
import kserve
import uvicorn


class Loopback(uvicorn.Config):  # KServe hard-codes every interface and has no option for it
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **{**kwargs, "host": "127.0.0.1", "access_log": False})


class Model(kserve.Model):
    def __init__(self):
        super().__init__("m")
        self.forward, self.ready = engine.load(), True

    async def predict(self, payload, headers=None):
        if isinstance(payload, dict):
            y = self.forward(engine.array(payload["data"], payload["shape"]))
            return {"shape": y.shape, "data": y.ravel().tolist()}
        y, binary = self.forward(payload.inputs[0].as_numpy()), payload.use_binary_outputs
        out = kserve.InferOutput("y", list(y.shape), "FP32")
        out.set_data_from_numpy(y, binary_data=binary)
        return kserve.InferResponse(
            payload.id or "0",
            "m",
            [out],
            use_binary_outputs=binary,
            requested_outputs=payload.request_outputs,
        )


if __name__ == "__main__":
    import asyncio

    import uvloop

    uvicorn.Config = Loopback
    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
    asyncio.set_event_loop(asyncio.new_event_loop())
    server = kserve.ModelServer(
        http_port=engine.PORT, enable_grpc=False, enable_latency_logging=False
    )
    logging.disable(logging.INFO)
    server.start([Model()])
