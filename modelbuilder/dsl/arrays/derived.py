"""Functions that are a line or two of others."""

import operator
from typing import Any

import numpy as np

from ...errors import BoundsError, DomainError, ShapeError, UnsupportedError
from ...ir import routines
from ..core import operands
from ..core.dispatch import implements
from ..core.operands import as_array, as_axis
from ..core.values import as_index
from . import creation
from .fallback import implements_unless_known


def _cycled(values: Any, count: Any) -> Any:
    """`count` of the values, starting again when they run out."""
    line = as_array(values).reshape(-1)
    return line[creation.arange(count) % line.size]


@implements_unless_known(np.resize)
def _resize(a: Any, new_shape: Any) -> Any:
    result = creation.zeros(new_shape, as_array(a).dtype)
    return result if 0 in as_array(a)._shape else _cycled(a, result.size).reshape(result.shape)


@implements(np.put)
def _put(a: Any, ind: Any, v: Any) -> None:
    at = as_array(ind).reshape(-1)
    if 0 not in as_array(v)._shape:
        a.flat[at] = _cycled(v, at.size)


@implements(np.place)
def _place(arr: Any, mask: Any, vals: Any) -> None:
    where, line = as_array(mask).astype(bool).reshape(arr.shape), as_array(vals).reshape(-1)
    routines.require([as_index(line.size) - 1], ShapeError, "np.place needs at least one value")
    ranks = where.cumsum().reshape(arr.shape) - 1
    np.copyto(arr, line[ranks % line.size], "unsafe", where)


@implements_unless_known(np.choose)
def _choose(a: Any, choices: Any) -> Any:
    options = [operands.as_operand(choice) for choice in choices]
    if (which := as_array(a)).dtype.kind not in "biu":
        raise UnsupportedError("np.choose needs integers to choose with")
    is_valid = as_array((which >= 0) & (which < len(options)))
    operands.require_all(is_valid, BoundsError, "np.choose got an index that has no choice")
    result: Any = creation.zeros((), operands.result_type(*options))
    for number, option in enumerate(options):
        result = np.where(which == number, option, result)
    return operands.scalar_if_no_axes(result)


@implements_unless_known(np.rollaxis)
def _rollaxis(a: Any, axis: int, start: int = 0) -> Any:
    axis, place = as_axis(axis, a.ndim), start if start == a.ndim else as_axis(start, a.ndim)
    return np.moveaxis(a, axis, place - (axis < place))


@implements_unless_known(np.dsplit)
def _dsplit(ary: Any, indices_or_sections: Any) -> Any:
    return np.split(ary, indices_or_sections, 2)


@implements_unless_known(np.diagflat)
def _diagflat(v: Any, k: int = 0) -> Any:
    return np.diag(as_array(v).reshape(-1), k)


@implements_unless_known(np.ediff1d)
def _ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Any:
    line = as_array(ary).reshape(-1)
    parts = [as_array(x) for x in (to_begin, line[1:] - line[:-1], to_end) if x is not None]
    if not all(np.can_cast(part.dtype, line.dtype, "same_kind") for part in parts):
        raise UnsupportedError("the ends of np.ediff1d must be of the array's kind")
    return np.concatenate([part.reshape(-1).astype(line.dtype) for part in parts])


@implements_unless_known(np.sort_complex)
def _sort_complex(a: Any) -> Any:
    return np.sort(a).astype(np.sort_complex(np.zeros(1, a.dtype)).dtype)


@implements_unless_known(np.logspace)
def _logspace(start: Any, stop: Any, num: Any = 50, endpoint: bool = True, base: Any = 10.0) -> Any:
    if np.ndim(base):
        raise UnsupportedError("np.logspace with traced arguments needs one base")
    return np.power(base, creation.linspace(start, stop, num, endpoint))


@implements_unless_known(np.geomspace)
def _geomspace(start: Any, stop: Any, num: Any = 50, endpoint: bool = True) -> Any:
    if operands.result_type(start, stop, 1.0).kind == "c":
        raise UnsupportedError("np.geomspace with traced ends needs real numbers")
    first, last = (creation.full((), end, float)[()] for end in (start, stop))
    operands.require_all(as_array((first != 0) & (last != 0)), DomainError, "np.geomspace has no 0")
    sign = np.sign(first)
    points = sign * _logspace(np.log10(first * sign), np.log10(last * sign), num, endpoint)
    points[-1:] = last if endpoint else points[-1:]
    points[:1] = first
    return points


def _from_shape(function: Any) -> None:
    @implements(function)
    def indices(arr: Any, *args: Any, **kwargs: Any) -> Any:
        like = np.broadcast_to(False, tuple(map(operator.index, arr.shape)))
        return tuple(map(creation.asarray, function(like, *args, **kwargs)))


for _function in (np.tril_indices_from, np.triu_indices_from, np.diag_indices_from):
    _from_shape(_function)
