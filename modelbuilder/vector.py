"""The vector layer: values of static shape, with explicit transfers to and from arrays."""

from .dsl.intrinsics.printing import print
from .dsl.intrinsics.vector import (
    broadcast,
    contract,
    extract,
    fma,
    iota,
    load,
    outerproduct,
    shape_cast,
    store,
    transpose,
)

__all__ = [
    "broadcast", "contract", "extract", "fma", "iota", "load", "outerproduct", "print",
    "shape_cast", "store", "transpose",
]  # fmt: skip
