"""BentoML: one worker, an async API (no thread hop), with metrics and logs off."""

import bentoml
import engine


@bentoml.service(
    workers=1,
    metrics={"enabled": False},
    monitoring={"enabled": False},
    logging={"access": {"enabled": False}},
)
class Model:
    def __init__(self):
        self.model = engine.load()

    @bentoml.api
    async def forward(self, shape: list[int], data: list[float]) -> dict:
        y = self.model(engine.array(data, shape))
        return {"shape": y.shape, "data": y.ravel().tolist()}
