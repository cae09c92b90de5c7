"""Models: a program with declared inputs and weights."""

from gradwire.models.definition import Definition, Input
from gradwire.models.model import Initial, Model, create_model
from gradwire.models.prediction import Question, predict, stacker

__all__ = [
    "Definition",
    "Initial",
    "Input",
    "Model",
    "Question",
    "create_model",
    "predict",
    "stacker",
]
