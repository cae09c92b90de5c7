"""Lets a product read a view that no strides describe as a matrix, as an image's patches are."""

import math

from gradwire.dtypes import Shape
from gradwire.lowering.kernels import NO_BUFFER, Access, Product, View, row_major

_SHORTEST_RUN = 6
_LONGEST_STEP_BYTES = 512


def through_view(product: Product, shape: Shape, view_shape: Shape, place: Access) -> Product:
    """`product.a` lies in a copy of the view. Do without it, if the depth is whole axes of it."""
    a = product.a
    low, high = a.step, a.step * product.depth
    edges = {math.prod(view_shape), *row_major(view_shape)}
    # Then a step along the depth moves by the same distance in every row.
    inner = sum(
        (n - 1) * stride for n, stride in zip(shape, a.strides, strict=True) if stride < high
    )
    is_separable = inner < low and all(stride % high == 0 for stride in a.strides if stride >= high)
    if place.buffer == NO_BUFFER or a.offset or min(a.strides) < 0 or low <= 0:
        return product
    if not (is_separable and {low, high} <= edges):
        return product
    axes: list[tuple[int, int]] = []
    for size, stride, apart in zip(view_shape, place.strides, row_major(view_shape), strict=True):
        if size > 1 and axes and axes[-1][1] == size * stride and size * apart not in (low, high):
            axes[-1] = (axes[-1][0] * size, stride)
        elif size > 1:
            axes.append((size, stride))
    view = View(place.offset, tuple(axes))
    run, step = view.run(low)
    if run < _SHORTEST_RUN or abs(step) * product.dtype.itemsize > _LONGEST_STEP_BYTES:
        return product
    return product._replace(a=a._replace(buffer=place.buffer), view=view)
