"""Functions whose results' sizes depend on the data. `indexing` has `x[mask]` itself."""

from typing import Any

import numpy as np

from ...errors import BoundsError, DomainError, ShapeError, TraceError
from ...ir.dtypes import BOOL, I64
from ..core import operands
from ..core.dispatch import implements
from ..core.operands import as_array
from ..core.values import Array, as_index, describe, from_index
from . import creation
from .fallback import implements_unless_known
from .indexing import positions_of


def _truths(a: Any) -> Array:
    return as_array(a).astype(BOOL, copy=False)


@implements_unless_known(np.nonzero)
def _nonzero(a: Any) -> tuple[Array, ...]:
    if not np.ndim(a):
        raise ShapeError("np.nonzero needs an array with at least one axis")
    return tuple(positions_of(_truths(a)))


@implements_unless_known(np.flatnonzero)
def _flatnonzero(a: Any) -> Array:
    return positions_of(_truths(a).reshape(-1))[0]


@implements_unless_known(np.argwhere)
def _argwhere(a: Any) -> Any:
    if not np.ndim(a):
        return _argwhere(as_array(a)[None])[:, :0]
    return np.stack(_nonzero(a)).T


@implements_unless_known(np.compress)
def _compress(condition: Any, a: Any, axis: Any = None) -> Any:
    mask, (array, axis) = _truths(condition), operands.with_axis(a, axis)
    if mask.ndim != 1:
        raise ShapeError(f"np.compress needs a condition with one axis, not {describe(mask)}")
    before, size = [slice(None)] * axis, array.shape[axis]
    if mask._shape[0] != array._shape[axis]:
        operands.require_all(
            ~np.any(mask[size:]), BoundsError, "np.compress got a True past the end of the array"
        )
        array, mask = array[(*before, slice(mask.shape[0]))], mask[:size]
    return array[(*before, mask)]


@implements_unless_known(np.extract)
def _extract(condition: Any, arr: Any) -> Any:
    return _compress(as_array(condition).reshape(-1), arr)


@implements(np.putmask)
def _putmask(a: Any, /, mask: Any, values: Any) -> None:
    cycle = as_array(values).reshape(-1)
    spread = cycle[0] if cycle._shape == (1,) else cycle[creation.arange(a.size) % cycle.size]
    where = _truths(mask).reshape(a.shape)
    np.copyto(a, spread.reshape(a.shape) if spread.ndim else spread, "unsafe", where)


@implements_unless_known(np.trim_zeros)
def _trim_zeros(filt: Any, trim: str = "fb") -> Any:
    line, ends = as_array(filt), trim.lower()
    if line.ndim != 1 or ends not in ("f", "b", "fb", "bf"):
        raise DomainError(f"np.trim_zeros cannot trim {trim!r} from {describe(line)}")
    at = np.flatnonzero(line)
    start = at.min(initial=line.size) if "f" in ends else None
    return line[start : at.max(initial=-1) + 1 if "b" in ends else None]


def repeated_positions(counts: Array) -> Any:
    """`np.repeat(np.arange(len(counts)), counts)`."""
    if not np.can_cast(counts.dtype, I64):
        raise TraceError(f"np.repeat needs integer counts, not {describe(counts)}")
    operands.require_all(counts >= 0, DomainError, "np.repeat cannot take a negative count")
    total = from_index(as_index(counts.sum(dtype=I64)))
    steps = creation.zeros(total + 1, I64)
    np.add.at(steps, counts.cumsum(dtype=I64), 1)
    return steps._sliced(0, 0, steps._shape[0] - 1).cumsum()
