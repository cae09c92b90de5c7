"""Handwritten: FastAPI + pydantic lists + onnxruntime."""

import engine
from fastapi import FastAPI
from pydantic import BaseModel

model = engine.load("ort")
app = FastAPI()


class Tensor(BaseModel):
    shape: list[int]
    data: list[float]


@app.post("/forward")
async def forward(t: Tensor) -> Tensor:
    y = model(engine.array(t.data, t.shape))
    return Tensor(shape=y.shape, data=y.ravel().tolist())


engine.uvicorn_run(app)
