"""ONNX files, in and out. Only this package imports onnx, which is slow to load."""

from gradwire.onnx.exporter import export_model
from gradwire.onnx.importer import import_model

__all__ = ["export_model", "import_model"]
