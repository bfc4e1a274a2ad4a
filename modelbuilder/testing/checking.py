"""Runs one kernel in several ways, and compares everything that a caller could observe."""

import copy
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..api import boundary
from ..api.kernel import Kernel
from ..api.structures import containers, trees
from ..errors import ModelBuilderError, TraceError
from ..ir import dtypes
from ..ir.dtypes import NDArray

_RTOL = {dtypes.BF16: 3e-2, dtypes.F16: 4e-3, dtypes.F32: 1e-5, dtypes.F64: 1e-12}
_ERROR_KINDS = (IndexError, ValueError, TypeError, ArithmeticError, MemoryError)
_NUDGES = 4
_ALIGNMENT = 64


class _Outcome(NamedTuple):
    name: str
    result: Any
    args: Any
    error: Exception | None

    @property
    def observed(self) -> dict[str, Any]:
        return dict([*_leaves(self.result, "result"), *_leaves(self.args, "args")])


def check(
    kernel: Callable[..., Any],
    *args: Any,
    backends: Iterable[str] | Mapping[str, Mapping[str, Any]] = ("interpreter", "cpu"),
    reference: Callable[..., Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Any:
    """Raises AssertionError unless `kernel(*args)` does the same under NumPy and on each back end.

    It compares the results, their types and shapes, the arguments afterwards, and any error. Each
    run gets its own copy of the arguments, with the same layout and overlap. `backends` holds
    names, or maps names to options. `reference` replaces the undecorated function; where NumPy
    cannot run that, the interpreter stands in.

    Floats may differ by `rtol`, which follows the dtype, plus `atol`, which follows the size of
    the result and its sensitivity to the inputs. Returns the first back end's result, or its error
    if NumPy raised one of the same kind.

    >>> mb.testing.check(mb.kernel(lambda x: x // 2), np.array([-7, 7]))
    array([-4,  3])
    """
    function = kernel._function if isinstance(kernel, Kernel) else kernel
    chosen = _with_options(kernel, backends)
    baseline = reference or function
    expected = _run("the reference" if reference else "NumPy", baseline, args)
    if reference is None and isinstance(expected.error, ModelBuilderError):
        if list(chosen) == ["interpreter"]:
            warnings.warn("NumPy cannot run this kernel, so nothing checks it", stacklevel=2)
        options = chosen.get("interpreter") or _with_options(kernel, "interpreter")["interpreter"]
        baseline = Kernel(function, "interpreter", options)
        expected = _run("the interpreter", baseline, args)
        if expected.error:
            raise expected.error
    found = []
    for name, options in chosen.items():
        found.append(_run(f"the {name} back end", Kernel(function, name, options), args))
        if found[-1].error or expected.error:
            _compare_errors(found[-1], expected)
        else:
            _compare(found[-1], expected, rtol, atol, lambda by: _spread(baseline, args, by))
    return found[0].error or found[0].result


def _with_options(kernel: Any, backends: Any) -> dict[str, dict[str, Any]]:
    names = [backends] if isinstance(backends, str) else list(backends)
    if not names:
        raise TraceError("mb.testing.check needs at least one back end")
    given = backends if isinstance(backends, Mapping) else {}
    own = kernel._options_for if isinstance(kernel, Kernel) else lambda _: {}
    return {name: {**own(name), **given.get(name, {})} for name in names}


def _run(name: str, function: Callable[..., Any], args: Any) -> _Outcome:
    args = _copied(args)
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)
            return _Outcome(name, function(*args), args, None)
    except Exception as error:
        return _Outcome(name, None, args, error)


def _leaves(tree: Any, path: str) -> Iterator[tuple[str, Any]]:
    flattener = trees.Flattener(is_leaf=lambda x: hasattr(type(x), "toarray") or _is_function(x))
    for name, leaf in zip(trees.paths(flattener.add(tree), path), flattener.leaves, strict=True):
        yield name, leaf.toarray() if hasattr(leaf, "toarray") else leaf


def _is_function(x: Any) -> bool:
    return callable(x) and not containers.is_object(type(x))


def _copied(args: Any) -> Any:
    """A deep copy whose arrays keep their strides, alignment, flags and overlap."""
    leaves = [x for _, x in _leaves(args, "")]
    arrays = [x for x in leaves if isinstance(x, np.ndarray) and x.size and not x.dtype.hasobject]
    groups: list[tuple[int, int, list[NDArray]]] = []
    for array in sorted(arrays, key=np.lib.array_utils.byte_bounds):
        low, high = np.lib.array_utils.byte_bounds(array)
        start, end, members = groups.pop() if groups and low < groups[-1][1] else (low, high, [])
        groups.append((start, max(end, high), [*members, array]))
    memo: dict[int, Any] = {id(x): x for x in leaves if _is_function(x)}
    for start, end, members in groups:
        memory = np.zeros(end - start + _ALIGNMENT, np.uint8)
        shift = (start - memory.ctypes.data) % _ALIGNMENT - start
        for x in members:
            twin = np.ndarray(x.shape, x.dtype, memory, x.ctypes.data + shift, x.strides)
            twin[...] = x
            twin.flags.writeable = x.flags.writeable
            memo[id(x)] = twin
    return copy.deepcopy(args, memo)


def _compare_errors(got: _Outcome, want: _Outcome) -> None:
    errors = (got.error, want.error)
    if not any(all(isinstance(error, kind) for error in errors) for kind in _ERROR_KINDS):
        did = [f"raised {type(e).__name__}: {e}" if e else "returned" for e in errors]
        raise AssertionError(f"{want.name} {did[1]}\nbut {got.name} {did[0]}") from got.error


def _numeric(x: Any) -> NDArray | None:
    """`x` in native byte order, if it is a number, an array or a buffer."""
    is_number = isinstance(x, int | float | complex) or hasattr(x, "__array__")
    if (array := np.asarray(x) if is_number else boundary.view_of(x)) is None:
        return None
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _describe(x: Any) -> str:
    if not isinstance(x, np.ndarray | np.generic):
        return f"a Python {type(x).__name__}"
    return f"{x.dtype.name}{list(x.shape)}"  # the same for a scalar and an array with no axes


def _rtol_for(values: Sequence[Any]) -> float:
    arrays = (array for array in map(_numeric, values) if array is not None)
    return max((_RTOL.get(dtypes.real_part(array.dtype), 0.0) for array in arrays), default=0.0)


def _compare(
    got: _Outcome,
    want: _Outcome,
    rtol: float | None,
    atol: float | None,
    spread: Callable[[float], dict[str, NDArray]],
) -> None:
    actual, expected = got.observed, want.observed
    if actual.keys() != expected.keys():
        raise AssertionError(f"{got.name} gave {[*actual]}, but {want.name} gave {[*expected]}")
    inputs = [x for _, x in _leaves(want.args, "")]
    for path, wanted in expected.items():
        found = actual[path]
        a, b = _numeric(found), _numeric(wanted)
        if _describe(found) != _describe(wanted):
            problem = f"{_describe(found)} from {got.name}, but {_describe(wanted)}"
            raise AssertionError(f"{path} is {problem} from {want.name}")
        if a is None or b is None:
            if path.startswith("result") and found != wanted:
                raise AssertionError(f"{path} is {found!r} from {got.name}, not {wanted!r}")
            continue
        relative = _rtol_for([b, *inputs]) if rtol is None else rtol
        wrong = _mismatches(a, b, relative, atol)
        if wrong.any() and atol is None and _rtol_for([b]):
            wrong = _mismatches(a, b, relative, None, spread(relative).get(path, 0.0))
        if wrong.any():
            at = tuple(map(int, np.argwhere(wrong)[0]))
            raise AssertionError(
                f"{path}{list(at) or ''} is {a[at]} from {got.name}, but {b[at]} from {want.name} "
                f"({wrong.sum()} of {wrong.size} elements differ)"
            )


def _mismatches(
    a: NDArray, b: NDArray, rtol: float, atol: float | None, slack: Any = 0.0
) -> NDArray:
    if dtypes.kind(b.dtype) not in "fc":
        return np.asarray(a != b)
    tiny = float(dtypes.float_limits(b.dtype).tiny)  # subnormal results may flush to zero
    with np.errstate(all="ignore"):
        a, b = a.astype(np.complex128), b.astype(np.complex128)
        if atol is None:
            sizes = abs(b[np.isfinite(b) & (b != 0)])
            atol = (
                tiny + slack + (rtol * np.quantile(sizes, 0.5, method="lower") if sizes.size else 0)
            )
        close = np.isfinite(a) & np.isfinite(b) & (abs(a - b) <= atol + abs(rtol * b))
        return np.asarray(~(close | (a == b) | (np.isnan(a) & np.isnan(b))))


def _spread(function: Callable[..., Any], args: Any, by: float) -> dict[str, NDArray]:
    """How far each result moves when the inputs are nudged by the fraction `by`.

    A sum that cancels is only as accurate as its terms. Each nudge is made in both directions and
    the smaller move counts, so that the jump of a function such as floor excuses nothing.
    """

    def nudged(seed: int, sign: int) -> dict[str, Any]:
        def run(*copies: Any) -> Any:
            random = np.random.default_rng(seed)
            for _, x in _leaves(copies, ""):
                if isinstance(x, np.ndarray) and _rtol_for([x]):
                    x.flags.writeable = True
                    x[...] = x * (1 + sign * by * random.uniform(-1, 1, x.shape))
            return function(*copies)

        observed = _run("", run, args).observed.items()
        return {k: np.asarray(x).astype(complex) for k, x in observed if _rtol_for([x])}

    with np.errstate(all="ignore"):
        middle, spread = nudged(0, 0), dict[str, Any]()
        for seed in range(_NUDGES):
            up, down = nudged(seed, 1), nudged(seed, -1)
            for path in middle.keys() & up.keys() & down.keys():
                move = np.minimum(abs(up[path] - middle[path]), abs(down[path] - middle[path]))
                spread[path] = np.maximum(spread.get(path, 0.0), np.where(move < np.inf, move, 0))
    return spread
