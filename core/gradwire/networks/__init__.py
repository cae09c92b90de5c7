"""Imported models: their stored form, and what each ONNX operator means in our ops."""

from gradwire.networks import layers, mathematics, shapes, tabular  # noqa: F401  (they register)
from gradwire.networks.network import Network, Node

__all__ = ["Network", "Node"]
