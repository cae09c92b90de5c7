"""The ops, a module a family. Importing this package fills the registry."""

from gradwire.ops import (
    activations,
    arithmetic,
    choosing,
    comparisons,
    complex_numbers,
    images,
    indexing,
    layers,
    linear_algebra,
    making,
    products,
    reductions,
    scans,
    shapes,
    special,
    transcendental,
)

FAMILIES = (
    products,
    reductions,
    scans,
    arithmetic,
    transcendental,
    special,
    activations,
    complex_numbers,
    comparisons,
    choosing,
    shapes,
    indexing,
    making,
    linear_algebra,
    images,
    layers,
)
