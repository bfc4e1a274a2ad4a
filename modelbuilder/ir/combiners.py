"""The scalar ops that reductions, scans and scatters combine elements with, in any grouping."""

import math
from typing import Any, NamedTuple

import numpy as np

from . import dtypes
from .dtypes import DType


class Combiner(NamedTuple):
    op: str
    ufunc: np.ufunc
    kinds: str  # of the dtypes on which `op` is that ufunc
    vector_kind: str | None = None  # what the vector dialect calls it

    @property
    def is_unsigned(self) -> bool:
        return self.kinds == "u"

    def identity(self, dtype: DType) -> Any:
        """The element that changes nothing, with its bits read as `dtype`."""
        if self.ufunc in (np.fmax, np.fmin):
            return math.nan
        if self.ufunc.identity is not None:
            return np.asarray(self.ufunc.identity).astype(dtype).item()
        is_maximum = self.ufunc is np.maximum
        if dtypes.kind(dtype) == "f":
            return -math.inf if is_maximum else math.inf
        if dtype == dtypes.BOOL:  # as a signed number, a set bit is -1
            return is_maximum != self.is_unsigned
        limits = np.iinfo(dtypes.unsigned(dtype) if self.is_unsigned else dtypes.signed(dtype))
        return np.asarray(limits.min if is_maximum else limits.max, limits.dtype).view(dtype).item()


COMBINERS = {
    combiner.op: combiner
    for combiner in (
        Combiner("arith.addf", np.add, "f", "add"),
        Combiner("arith.addi", np.add, "iu", "add"),
        Combiner("complex.add", np.add, "c"),
        Combiner("arith.mulf", np.multiply, "f", "mul"),
        Combiner("arith.muli", np.multiply, "iu", "mul"),
        Combiner("complex.mul", np.multiply, "c"),
        Combiner("arith.maximumf", np.maximum, "f", "maximumf"),
        Combiner("arith.maxsi", np.maximum, "i", "maxsi"),
        Combiner("arith.maxui", np.maximum, "u", "maxui"),
        Combiner("arith.minimumf", np.minimum, "f", "minimumf"),
        Combiner("arith.minsi", np.minimum, "i", "minsi"),
        Combiner("arith.minui", np.minimum, "u", "minui"),
        Combiner("arith.maxnumf", np.fmax, "f", "maxnumf"),
        Combiner("arith.minnumf", np.fmin, "f", "minnumf"),
        Combiner("arith.andi", np.bitwise_and, "biu", "and"),
        Combiner("arith.ori", np.bitwise_or, "biu", "or"),
        Combiner("arith.xori", np.bitwise_xor, "biu", "xor"),
    )
}
_BY_UFUNC = {(x.ufunc.__name__, kind): x for x in COMBINERS.values() for kind in x.kinds}
_WITHOUT_NAN = {"fmax": "maximum", "fmin": "minimum"}
_ON_BOOL = {
    "add": "bitwise_or", "maximum": "bitwise_or",
    "multiply": "bitwise_and", "minimum": "bitwise_and",
}  # fmt: skip


def has_combiner(ufunc: str, dtype: DType) -> bool:
    return _key(ufunc, dtype) in _BY_UFUNC


def for_ufunc(ufunc: str, dtype: DType) -> Combiner:
    """What the ufunc with this name is on `dtype`."""
    return _BY_UFUNC[_key(ufunc, dtype)]


def _key(ufunc: str, dtype: DType) -> tuple[str, str]:
    kind = dtypes.kind(dtype)
    ufunc = ufunc if kind == "f" else _WITHOUT_NAN.get(ufunc, ufunc)
    return (_ON_BOOL.get(ufunc, ufunc) if kind == "b" else ufunc), kind
