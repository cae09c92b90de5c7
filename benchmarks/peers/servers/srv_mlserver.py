"""MLServer, V2 REST, parallel_workers 0, with metrics, gzip and access logs off."""

import engine
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class Model(MLModel):
    async def load(self):
        self.forward = engine.load()
        return True

    async def predict(self, payload):
        y = self.forward(NumpyCodec.decode_input(payload.inputs[0]))
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("y", y)])


if __name__ == "__main__":
    import json
    import os
    import sys
    from pathlib import Path

    Path("settings.json").write_text(
        json.dumps(
            {
                "host": "127.0.0.1",
                "http_port": engine.PORT,
                "grpc_port": int(os.environ["PEER_PORT2"]),
                "parallel_workers": 0,
                "debug": False,
                "metrics_endpoint": None,
                "gzip_enabled": False,
            }
        )
    )
    Path("model-settings.json").write_text(
        json.dumps(
            {
                "name": "m",
                "implementation": "srv_mlserver.Model",
                "max_batch_size": engine.BATCH,
                "max_batch_time": 0.001 if engine.BATCH else 0,
            }
        )
    )
    exe = str(Path(sys.executable).with_name("mlserver"))
    os.execv(exe, [exe, "start", "."])
