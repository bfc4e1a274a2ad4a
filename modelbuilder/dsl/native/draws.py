"""The methods of NumPy's generators. Each gives the very numbers that NumPy's own would."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...errors import DomainError, RangeError, ShapeError, TraceError, UnsupportedError
from ...ir import dtypes, routines, structured
from ...ir.dtypes import BOOL, F32, F64, I64, DType
from ...ir.symbolic import Shape
from ..arrays import creation, shapes
from ..core import broadcasting, hooks, operands
from ..core.operands import as_array, as_axis, as_operand, require_all
from ..core.values import Array, Tensor, as_size, describe, from_index
from .streams import LEGACY_METHODS, METHODS, Stream

_LARGEST_RATE = 2.0**63 - 10 * 2.0**31.5


def _not_negative(x: Any) -> Any:
    return ~np.signbit(x) | (x != x)


def _positive(x: Any) -> Any:
    return np.logical_not(x <= 0)


def _spread(loc: Any = 0.0, scale: Any = 1.0) -> Any:
    return _not_negative(scale)


# A distribution's parameters are those of the function that says whether they are valid.
_SHARED: dict[str, Callable[..., Any]] = {  # these are in `np.random` too
    "exponential": lambda scale=1.0: _not_negative(scale),
    "gumbel": _spread,
    "laplace": _spread,
    "logistic": _spread,
    "lognormal": lambda mean=0.0, sigma=1.0: _not_negative(sigma),
    "normal": _spread,
    "poisson": lambda lam=1.0: (lam >= 0) & (lam <= _LARGEST_RATE),
    "triangular": lambda left, mode, right: _positive(right - left) & ~_descends(left, mode, right),
}
_NEWER: dict[str, Callable[..., Any]] = {
    "beta": lambda a, b: _positive(a) & _positive(b),
    "binomial": lambda n, p: (n >= 0) & (p >= 0) & (p <= 1),
    "chisquare": lambda df: _positive(df),
    "f": lambda dfnum, dfden: _positive(dfnum) & _positive(dfden),
    "gamma": lambda shape, scale=1.0: _not_negative(shape) & _not_negative(scale),
    "geometric": lambda p: (p > 0) & (p <= 1),
    "logseries": lambda p: (p >= 0) & (p < 1),
    "noncentral_chisquare": lambda df, nonc: _positive(df) & _not_negative(nonc),
    "pareto": lambda a: _positive(a),
    "power": lambda a: _positive(a),
    "rayleigh": lambda scale=1.0: _not_negative(scale),
    "standard_cauchy": lambda: True,
    "standard_gamma": lambda shape: _not_negative(shape),
    "standard_t": lambda df: _positive(df),
    "vonmises": lambda mu, kappa: _not_negative(kappa),
    "wald": lambda mean, scale: _positive(mean) & _positive(scale),
    "weibull": lambda a: _not_negative(a),
    "zipf": lambda a: a > 1,
}
_DISCRETE = ("binomial", "geometric", "logseries", "poisson", "zipf")


def _descends(left: Any, mode: Any, right: Any) -> Any:
    return np.logical_or(left > mode, mode > right)


def _method(*tables: dict[str, Any], names: str) -> Callable[[Callable[..., Any]], Any]:
    def register(function: Callable[..., Any]) -> Any:
        for table in tables:
            table.update(dict.fromkeys(names.split(), function))
        return function

    return register


def _converted(x: Any, dtype: DType) -> Any:
    """A parameter in `dtype`. A constant stays one, so that it is checked while tracing."""
    return as_operand(x).astype(dtype) if operands.has_traced(x) else np.asarray(x, dtype)[()]


def _draw(
    stream: Stream, method: str, parameters: Sequence[Any], size: Any, dtype: DType, **options: Any
) -> Any:
    """One draw for each element, in order. Each parameter has the result's shape, or no axes."""
    arrays = [as_array(x) for x in parameters]
    shape: Shape = (
        broadcasting.common_shape(arrays) if size is None else creation.new_shape(size, dtype)
    )
    inputs = [shapes.broadcast_to(x, [*map(from_index, shape)]) if x.ndim else x for x in arrays]
    model = structured.empty(shape, dtype)
    given = [stream.handle(), model, *(x._tensor() for x in inputs)]
    options |= {"method": method, "legacy": stream.is_legacy, "dtype": dtype.name}
    (value,) = routines.call_routine("random.draw", given, [model.type], **options)
    return Tensor._of(value, shape, dtype)


def _as_python(result: Any, size: Any) -> Any:
    return result.item() if size is None and not result.ndim else result


def _distribution(name: str, is_valid: Callable[..., Any]) -> Callable[..., Any]:
    last = inspect.Parameter("size", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None)
    signature = inspect.Signature([*inspect.signature(is_valid).parameters.values(), last])

    def draw(stream: Stream, *args: Any, **kwargs: Any) -> Any:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise UnsupportedError(f"{name} does not support these arguments: {error}") from None
        bound.apply_defaults()
        size = bound.arguments.pop("size")
        given = [_converted(x, I64 if key == "n" else F64) for key, x in bound.arguments.items()]
        require_all(is_valid(*given), DomainError, f"a parameter of {name} is outside its range")
        dtype = I64 if name in _DISCRETE else F64
        return _as_python(_draw(stream, name, given, size, dtype), size)

    return draw


LEGACY_METHODS.update({name: _distribution(name, test) for name, test in _SHARED.items()})
METHODS.update({name: _distribution(name, test) for name, test in (_SHARED | _NEWER).items()})


def _standard(name: str) -> None:
    def draw(stream: Stream, size: Any = None, dtype: Any = F64, *, out: Any = None) -> Any:
        if (dtype := np.dtype(dtype)) not in (F32, F64) or getattr(out, "dtype", dtype) != dtype:
            raise TraceError(f"{name} draws float32 or float64, into an array of the same dtype")
        if out is None:
            return _as_python(_draw(stream, name, [], size, dtype), size)
        size = out.shape if size is None else size
        return hooks.store(out, _draw(stream, name, [], size, dtype))

    METHODS[name], LEGACY_METHODS[name] = draw, lambda stream, size=None: draw(stream, size)


_standard("random")
_standard("standard_normal")
_standard("standard_exponential")
LEGACY_METHODS["random_sample"] = LEGACY_METHODS["random"]
LEGACY_METHODS["rand"] = lambda stream, *sizes: stream.random(sizes or None)
LEGACY_METHODS["randn"] = lambda stream, *sizes: stream.standard_normal(sizes or None)


@_method(METHODS, LEGACY_METHODS, names="uniform")
def _uniform(stream: Stream, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
    low, high = _converted(low, F64), _converted(high, F64)
    require_all(np.isfinite(high - low), RangeError, "the range of uniform must be finite")
    if not stream.is_legacy:
        require_all(high >= low, DomainError, "uniform needs low <= high")
    return _as_python(_draw(stream, "uniform", [low, high], size, F64), size)


def _whole(x: Any) -> Any:
    if not operands.has_traced(x):
        return np.asarray(x) if np.ndim(x) else int(x)
    x = as_operand(x)
    return x if dtypes.is_integer(x.dtype) else x.astype(I64)


@_method(METHODS, names="integers")
def _integers(
    stream: Stream, low: Any, high: Any = None, size: Any = None, dtype: Any = I64,
    endpoint: bool = False,
) -> Any:  # fmt: skip
    first, stop = map(_whole, (0, low) if high is None else (low, high))
    is_python, dtype = dtype is int or dtype is bool, dtypes.canonical(dtype)
    if dtype.kind not in "biu":
        raise TraceError(f"cannot draw integers of dtype {dtype}")
    if dtype.itemsize < 4 and (np.ndim(first) or np.ndim(stop)):
        raise UnsupportedError(f"arrays of bounds are not supported for {dtype}")
    if size is None or 0 not in operands.as_shape(size):
        require_all(
            first <= stop if endpoint else first < stop,
            DomainError,
            "there is no integer in the range",
        )
    last = stop if endpoint else stop - 1
    least, most = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    require_all(
        (first >= least) & (last <= most), DomainError, f"the range is out of bounds for {dtype}"
    )
    bounds = [min(max(x, least), most) if isinstance(x, int) else x for x in (first, last)]
    result = _draw(stream, "integers", [_converted(x, dtype) for x in bounds], size, dtype)
    if is_python:
        return _as_python(result, size)
    return operands.scalar_if_no_axes(result) if size is None else result


@_method(LEGACY_METHODS, names="randint")
def _randint(stream: Stream, low: Any, high: Any = None, size: Any = None, dtype: Any = int) -> Any:
    return _integers(stream, low, high, size, dtype)


@_method(METHODS, LEGACY_METHODS, names="permutation")
def _permutation(stream: Stream, x: Any, axis: int = 0) -> Any:
    if not np.ndim(given := as_operand(x)):
        return _draw(stream, "permutation", [], creation.arange(given).shape, I64)
    axis = as_axis(axis, given.ndim)
    return np.take(given, _permutation(stream, given.shape[axis]), axis)


@_method(METHODS, LEGACY_METHODS, names="shuffle")
def _shuffle(stream: Stream, x: Any, axis: int = 0) -> None:
    if not isinstance(x, Array) or not x.ndim:
        fix = "Pass the array as an argument, or use permutation."
        raise TraceError(f"cannot shuffle {describe(x)}, which is not a traced array", fix=fix)
    x[...] = _permutation(stream, x, axis)


def _weighted(stream: Stream, p: Any, count: Any, shape: Any) -> Any:
    weights = as_array(p)
    if weights.ndim != 1:
        raise ShapeError(f"p must have one axis, but is {describe(weights)}")
    message = "there are {} probabilities for {} choices"
    routines.require_equal(weights._shape[0], as_size(count), ShapeError, message)
    precision = weights.dtype if dtypes.kind(weights.dtype) == "f" else F64
    totals = weights.astype(F64).cumsum()
    is_whole = abs(totals[-1] - 1) <= math.sqrt(dtypes.float_limits(precision).eps)
    require_all(
        np.all(weights >= 0) & is_whole,
        DomainError,
        "probabilities must not be negative, and sum to 1",
    )
    return np.searchsorted(totals / totals[-1], _draw(stream, "random", [], shape, F64), "right")


@_method(METHODS, LEGACY_METHODS, names="choice")
def _choice(
    stream: Stream, a: Any, size: Any = None, replace: bool = True, p: Any = None, axis: int = 0,
    shuffle: bool = True,
) -> Any:  # fmt: skip
    pool = as_operand(a)
    if stream.is_legacy and np.ndim(pool) > 1:
        raise ShapeError(f"np.random.choice needs one axis, not {describe(pool)}")
    count = pool.shape[as_axis(axis, pool.ndim)] if np.ndim(pool) else pool
    if not dtypes.is_integer(operands.result_type(count)):
        raise DomainError(f"cannot choose from {describe(pool)}")
    shape = [from_index(x) for x in creation.new_shape(() if size is None else size, I64)]
    if p is not None and not replace:
        raise UnsupportedError("choice with both p and replace=False is not supported")
    if p is not None:
        at = _weighted(stream, p, count, shape)
    elif replace:
        at = _integers(stream, count, size=shape)
    else:
        wanted = math.prod(shape)
        require_all(
            wanted <= count, DomainError, "cannot choose more than there are, with replace=False"
        )
        if stream.is_legacy:
            order = _permutation(stream, count)
            at = order._sliced(0, 0, as_size(wanted))
        else:
            at = _draw(stream, "choice", [_converted(count, I64)], wanted, I64, shuffle=shuffle)
        at = at.reshape(shape)
    return np.take(pool, at, axis) if np.ndim(pool) else _as_python(at, size)


@_method(LEGACY_METHODS, names="seed")
def _seed(stream: Stream, seed: Any = None) -> None:
    number = None if seed is None else operands.scalar_if_no_axes(as_operand(seed))
    if number is None or np.ndim(number) or not dtypes.is_integer(operands.result_type(number)):
        raise UnsupportedError(f"np.random.seed in a kernel takes an integer, not {describe(seed)}")
    require_all((number >= 0) & (number < 2**32), DomainError, "a seed must be from 0 to 2**32 - 1")
    routines.call_routine("random.seed", [stream.handle(), operands.to_reg(number, I64).value], [])
