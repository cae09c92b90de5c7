"""Complex numbers."""

from gradwire.dtypes import FLOAT32, promote_types
from gradwire.graph import Tensor
from gradwire.ops.declare import FLOAT, agree
from gradwire.ops.transcendental import atan2
from gradwire.primitives.elementwise import COMPLEX, IMAG, REAL, cast, conjugate
from gradwire.primitives.movement import zeros_like
from gradwire.primitives.operands import Operand
from gradwire.registry import op


@op
def complex(re: Operand, im: Operand) -> Tensor:
    """Make complex numbers from their real and imaginary parts."""
    parts = agree(FLOAT, re, im)
    return COMPLEX(*[cast(part, promote_types(part.dtype, FLOAT32)) for part in parts])


@op
def real(x: Tensor) -> Tensor:
    """The real part."""
    return REAL(x) if x.dtype.kind == "c" else x


@op
def imag(x: Tensor) -> Tensor:
    """The imaginary part."""
    return IMAG(x) if x.dtype.kind == "c" else zeros_like(x)


@op
def conj(x: Tensor) -> Tensor:
    """The complex conjugate."""
    return conjugate(x)


@op
def angle(x: Tensor) -> Tensor:
    """The phase, from -pi to pi."""
    return atan2(imag(x), real(x))
