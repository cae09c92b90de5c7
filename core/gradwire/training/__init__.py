"""Training and evaluation."""

from gradwire.training.evaluation import evaluate
from gradwire.training.options import EarlyStopping, Optimizer, Options, Schedule
from gradwire.training.run import Result, Training, train

__all__ = [
    "EarlyStopping",
    "Optimizer",
    "Options",
    "Result",
    "Schedule",
    "Training",
    "evaluate",
    "train",
]
