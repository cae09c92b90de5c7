"""Each optimiser against PyTorch, step for step, across a restart and after a rollback."""

import copy

import numpy as np
import pytest

from tests.servers import serving
from tests.service.networks import DATA, NETWORK, WEIGHTS

torch = pytest.importorskip("torch")
OPTIMIZERS = [
    {"type": "sgd"},
    {"type": "sgd", "learning_rate": 0.1, "momentum": 0.9, "weight_decay": 0.01},
    {"type": "sgd", "learning_rate": 0.1, "momentum": 0.8, "nesterov": True},
    {"type": "adam"},
    {"type": "adam", "learning_rate": 0.03, "betas": [0.5, 0.9], "eps": 1e-3, "weight_decay": 0.1},
    {"type": "adamw", "learning_rate": 0.03},
    {"type": "rmsprop"},
    {"type": "rmsprop", "alpha": 0.8, "momentum": 0.5, "weight_decay": 0.1, "eps": 1e-4},
]


class Twin:
    def __init__(self, optimizer):
        self.weights = {name: torch.tensor(x, requires_grad=True) for name, x in WEIGHTS.items()}
        self.use(optimizer)

    def use(self, optimizer):
        options = {key.replace("learning_rate", "lr"): value for key, value in optimizer.items()}
        kinds = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW", "rmsprop": "RMSprop"}
        self.optimizer = getattr(torch.optim, kinds[options.pop("type")])(
            self.weights.values(), **options
        )

    def step(self, rows=slice(None), frozen=(), clip_norm=None):
        w, x, y = self.weights, torch.tensor(DATA["x"][rows]), torch.tensor(DATA["y"][rows])
        self.optimizer.zero_grad()
        z = torch.tanh(x @ w["w1"] + w["b1"]) @ w["w2"] + w["b2"]
        (loss := torch.nn.functional.cross_entropy(z, y)).backward()
        for name in frozen:
            w[name].grad = None
        if clip_norm:
            torch.nn.utils.clip_grad_norm_(w.values(), clip_norm)
        self.optimizer.step()
        return loss.item()

    def check(self, server, name):
        for key, x in server.weights(name).items():
            np.testing.assert_allclose(x, self.weights[key].detach(), rtol=1e-9, atol=1e-12)


def follow(server, name, twin, optimizer, steps=3):
    for _ in range(steps):
        reply = server.post(f"models/{name}/train", data=DATA, optimizer=optimizer)
        assert reply["loss"] == pytest.approx(twin.step(), rel=1e-9)
        twin.check(server, name)


@pytest.mark.parametrize("mode", ["auto", "never"])
def test_optimizers_follow_pytorch(stores, mode, backend):
    twins, saved = list(map(Twin, OPTIMIZERS)), []
    with serving("--compile", mode, **stores.environment, **backend) as server:
        for n, optimizer in enumerate(OPTIMIZERS):
            server.put(f"models/m{n}", **NETWORK)
            follow(server, f"m{n}", twins[n], optimizer)
            saved.append(copy.deepcopy(twins[n]))
    with serving("--compile", mode, **stores.environment, **backend) as server:
        for n, optimizer in enumerate(OPTIMIZERS):
            follow(server, f"m{n}", twins[n], None)  # The version remembers its optimiser.
            server.put(f"models/m{n}/aliases/default", version=4)
            follow(server, f"m{n}", saved[n], optimizer)
            other = OPTIMIZERS[n - 3]
            saved[n].use(other)
            follow(server, f"m{n}", saved[n], other)


@pytest.mark.parametrize(
    ("schedule", "scheduler"),
    [
        ("cosine", lambda s, o: s.CosineAnnealingLR(o, 12)),
        ({"type": "linear", "final_factor": 0.1}, lambda s, o: s.LinearLR(o, 1, 0.1, 12)),
        ({"type": "step", "step_size": 5, "gamma": 0.5}, lambda s, o: s.StepLR(o, 5, 0.5)),
        ({"type": "exponential", "gamma": 0.9}, lambda s, o: s.ExponentialLR(o, 0.9)),
        ({"warmup_steps": 4}, lambda s, o: s.LinearLR(o, 0.25, 1, 3)),
    ],
)
def test_minibatches_schedules_and_clipping(server, model, schedule, scheduler):
    twin = Twin(OPTIMIZERS[1])
    scheduler = scheduler(torch.optim.lr_scheduler, twin.optimizer)
    for _ in range(3):
        total = 0
        for start in range(0, 50, 16):
            total += twin.step(slice(start, start + 16), clip_norm=0.5) * min(16, 50 - start)
            scheduler.step()
    options = {
        "epochs": 3,
        "batch_size": 16,
        "shuffle": False,
        "clip_norm": 0.5,
        "schedule": schedule,
    }
    reply = server.post(f"{model}/train", data=DATA, optimizer=OPTIMIZERS[1], **options)
    assert reply["loss"] == pytest.approx(total / 50, rel=1e-9)
    twin.check(server, model.removeprefix("models/"))


def test_a_parameter_that_was_frozen_has_its_own_step_count(server, model):
    twin = Twin({"type": "adamw"})
    for trainable, frozen in [
        (["*2"], ["w1", "b1"]),
        (["*2"], ["w1", "b1"]),
        (None, []),
        (["w*"], ["b1", "b2"]),
        (None, []),
    ]:
        server.post(f"{model}/train", data=DATA, optimizer="adamw", trainable=trainable)
        twin.step(frozen=frozen)
    twin.check(server, model.removeprefix("models/"))
