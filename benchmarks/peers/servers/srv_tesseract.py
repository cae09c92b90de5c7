"""Tesseract's best shot: one /apply call returns the output and hand-derived numpy gradients.

Its usual way (/apply, then /vector_jacobian_product) would send the inputs twice.
"""

import numpy as np
from pydantic import BaseModel
from tesseract_core.runtime import Array, Float32

Matrix, Vector = Array[(None, None), Float32], Array[(None,), Float32]


class InputSchema(BaseModel):
    x: Matrix
    w: Matrix
    b: Vector


class OutputSchema(BaseModel):
    y: Matrix
    dx: Matrix
    dw: Matrix
    db: Vector


def apply(inputs: InputSchema) -> OutputSchema:
    y = np.maximum(inputs.x @ inputs.w + inputs.b, 0)
    g = (y > 0).astype(np.float32)
    return OutputSchema(y=y, dx=g @ inputs.w.T, dw=inputs.x.T @ g, db=g.sum(0))
