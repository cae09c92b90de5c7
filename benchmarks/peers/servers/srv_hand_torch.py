"""Handwritten: FastAPI + pydantic lists + PyTorch (forward, gradient, train step)."""

import os

import engine
import torch
from fastapi import FastAPI
from pydantic import BaseModel

torch.set_num_threads(1)


def build():
    mods = []
    for w, b in engine.layers():
        lin = torch.nn.Linear(*w.shape)
        lin.load_state_dict({"weight": torch.from_numpy(w.T), "bias": torch.from_numpy(b)})
        mods += [lin, torch.nn.ReLU()]
    return torch.nn.Sequential(*mods[:-1])


model, student = build().eval(), build()
adam = torch.optim.Adam(student.parameters(), lr=1e-3, fused=True)
app = FastAPI()


class Tensor(BaseModel):
    shape: list[int]
    data: list[float]

    def get(self):  # through numpy, which converts a list faster than torch.tensor does
        return torch.from_numpy(engine.array(self.data, self.shape))


def put(t):
    return Tensor(shape=t.shape, data=t.detach().numpy().ravel().tolist())


class Grad(BaseModel):
    x: Tensor
    w: Tensor
    b: Tensor


class Train(BaseModel):
    x: Tensor
    labels: list[int]


@app.post("/forward")
async def forward(t: Tensor) -> Tensor:
    with torch.inference_mode():
        return put(model(t.get()))


@app.post("/grad")
async def grad(r: Grad) -> dict[str, Tensor]:
    x, w, b = (t.get().requires_grad_() for t in (r.x, r.w, r.b))
    y = torch.relu(x @ w + b)
    y.sum().backward()
    return {"y": put(y), "dx": put(x.grad), "dw": put(w.grad), "db": put(b.grad)}


def save():
    """Keep the step across a power cut: write, sync, rename, sync the folder."""
    with open("next.pt", "wb") as f:
        torch.save({"model": student.state_dict(), "adam": adam.state_dict()}, f)
        f.flush()
        os.fsync(f.fileno())
    os.replace("next.pt", "latest.pt")
    folder = os.open(".", os.O_RDONLY)
    os.fsync(folder)
    os.close(folder)


@app.post("/train")
async def train(r: Train) -> dict[str, float]:
    adam.zero_grad()
    loss = torch.nn.functional.cross_entropy(student(r.x.get()), torch.tensor(r.labels))
    loss.backward()
    adam.step()
    if os.environ.get("PEER_DURABLE"):
        save()
    return {"loss": loss.item()}


engine.uvicorn_run(app)
