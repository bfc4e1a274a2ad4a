"""Makes `np.zeros(n)[0] = t`, `np.float32(t)` and `captured[t]` work in a kernel.

NumPy dispatches on its arguments, and these calls have no traced one to dispatch on. So the user's
function, and the helpers it names, run as copies whose globals hold stand-ins. NumPy itself and the
user's own functions are never changed.
"""

import functools
import sys
import sysconfig
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from ...errors import TraceError, UnsupportedError
from ...ir import trace
from ..algebra import sparse
from ..arrays import creation
from ..core import dispatch, operands
from ..core.values import Scalar
from . import frames, python_builtins

_CONSTRUCTORS = [
    np.zeros, np.ones, np.empty, np.full, np.zeros_like, np.ones_like, np.empty_like, np.full_like,
    np.arange, np.linspace, np.eye, np.identity, np.tri, np.indices, np.array, np.copy,
]  # fmt: skip
# These need a stand-in only to find traced values inside lists.
_CONVERTERS = [np.asarray, np.asanyarray, np.ascontiguousarray, np.asfortranarray]
# The first argument of every other function is one array.
_JOINERS = [np.concatenate, np.stack, np.vstack, np.hstack, np.dstack, np.column_stack, np.select]
_LIBRARIES = {*sys.stdlib_module_names, "modelbuilder", "numpy", "scipy", "jax", "torch"}
_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))


@functools.cache
def traced_version(function: Any, always: bool = False) -> Callable[..., Any]:
    """`function` as kernels see it. Outside a trace it is NumPy's own."""

    @functools.wraps(function)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        has_traced = operands.has_traced([*args, *kwargs.values()])
        if has_traced and args and function not in (*_CONSTRUCTORS, *_CONVERTERS, *_JOINERS):
            args = (_as_traced(args[0]), *args[1:])
        if trace.is_tracing() and (always or has_traced or function in _CONSTRUCTORS):
            try:
                return dispatch.call(function, *args, **kwargs)
            except UnsupportedError:  # such as an array of strings, which NumPy can still make
                if has_traced:
                    raise
        return function(*args, **kwargs)

    return stand_in


def _as_traced(value: Any) -> Any:
    """A list or a NumPy array as a traced array. A write would not reach the original."""
    if not isinstance(value, list | tuple | np.ndarray):
        return value
    array = creation.asarray(value)
    array._cell.read_only = "a captured array" if isinstance(value, np.ndarray) else ""
    return array


def _caster(type_: Any) -> Callable[..., Any]:
    def cast(value: Any = 0) -> Any:
        if not operands.has_traced(value):
            return type_(value)
        return operands.scalar_if_no_axes(creation.asarray(value, type_))

    return cast


class _NumPy:
    def __getattr__(self, name: str) -> Any:
        value = getattr(np, name)
        if value is np.isscalar:
            return lambda x: isinstance(x, Scalar) or np.isscalar(x)
        if _needs_stand_in(value):
            return traced_version(value)
        # Unless it is being called, it has to be the thing itself: a dtype, or a key of a dict.
        if not frames.is_being_called(sys._getframe(1)) or not callable(value):
            return value
        if isinstance(value, type):
            return _caster(value) if issubclass(value, np.number | np.bool) else value
        is_function = value in dispatch.IMPLEMENTATIONS and not isinstance(value, np.ufunc)
        return traced_version(value) if is_function else value


def _needs_stand_in(value: Any) -> bool:
    return any(value is function for function in (*_CONSTRUCTORS, *_CONVERTERS))


class _Captured(np.ndarray[Any, Any]):
    """A captured array, which traced values can index."""

    def __getitem__(self, key: Any) -> Any:
        items = key if isinstance(key, tuple) else (key,)
        parts = [[k.start, k.stop, k.step] if isinstance(k, slice) else k for k in items]
        return _as_traced(self)[key] if operands.has_traced(parts) else super().__getitem__(key)

    def dot(self, *args: Any, **kwargs: Any) -> Any:
        return np.dot(self, *args, **kwargs)

    def take(self, *args: Any, **kwargs: Any) -> Any:
        plain = self.view(np.ndarray)
        return traced_version(np.take)(plain, *args, **kwargs)

    def __setitem__(self, key: Any, value: Any) -> None:
        if not self.flags.writeable:
            fix = "Pass it as an argument, or write to a copy: mb.asarray(array)."
            raise TraceError("a captured array is a constant, and cannot be written", fix=fix)
        super().__setitem__(key, value)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(_Captured)


class _Module:
    """One of the user's modules, whose helpers get stand-ins too."""

    def __init__(self, module: ModuleType, replace: Callable[[Any], Any]) -> None:
        self.__wrapped__, self.__replace = module, replace

    def __getattr__(self, name: str) -> Any:
        return self.__replace(getattr(self.__wrapped__, name))


def _global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _global_names(inner)


class StandIns:
    """The copies for one trace. On exit, what they assigned to globals is passed on."""

    def __init__(self) -> None:
        self._made: dict[int, tuple[Any, Any]] = {}
        # By the id of the real globals: those, their copy, and the copy as we last left it.
        self._globals: dict[int, tuple[dict[str, Any], dict[str, Any], dict[str, Any]]] = {}
        self._cells: dict[int, tuple[CellType, CellType, Any]] = {}

    def __enter__(self) -> "StandIns":
        return self

    def __exit__(self, *exception: object) -> None:
        for real, copy, given in self._globals.values():
            real.update({k: v for k, v in copy.items() if k not in given or given[k] is not v})
        for cell, copied, held in self._cells.values():
            if copied.cell_contents is not held:
                cell.cell_contents = copied.cell_contents

    def replace(self, value: Any) -> Any:
        """The stand-in for `value`, which is usually `value` itself."""
        if id(value) in self._made:
            return self._made[id(value)][1]
        made = value
        if value is np:
            made = _NumPy()
        elif _needs_stand_in(value):
            made = traced_version(value)
        elif type(value) is np.ndarray:
            made = value.view(_Captured)
            made.flags.writeable = False
        elif sparse.is_scipy(value) and value.ndim == 2:
            made = sparse.from_scipy(value)
        elif isinstance(value, ModuleType) and not _is_library(value.__name__):
            if not (vars(value).get("__file__") or _INSTALLED[0]).startswith(_INSTALLED):
                made = _Module(value, self.replace)
        elif isinstance(value, FunctionType) and not _is_library(value.__globals__.get("__name__")):
            return self._copy(value)
        elif isinstance(value, MethodType) and isinstance(value.__func__, FunctionType):
            if (function := self.replace(value.__func__)) is not value.__func__:
                made = MethodType(function, value.__self__)
        elif type(value) is functools.partial:
            keywords = {key: self.replace(x) for key, x in value.keywords.items()}
            made = functools.partial(
                self.replace(value.func), *map(self.replace, value.args), **keywords
            )
        self._made[id(value)] = (value, made)
        return made

    def _copy(self, function: FunctionType) -> FunctionType:
        real = function.__globals__
        if id(real) not in self._globals:
            start = python_builtins.STAND_INS | real
            self._globals[id(real)] = (real, start, dict(start))
        _, names, given = self._globals[id(real)]
        self._made[id(function)] = (function, function)  # in case its closure holds itself
        closure = tuple(map(self._cell, function.__closure__ or ()))
        defaults = tuple(map(self.replace, function.__defaults__ or ()))
        copy = FunctionType(function.__code__, names, function.__name__, defaults, closure)
        copy.__kwdefaults__, copy.__dict__ = function.__kwdefaults__, function.__dict__
        self._made[id(function)] = (function, copy)
        for name in _global_names(function.__code__):
            if name in real and names.get(name) is real[name]:
                names[name] = given[name] = self.replace(real[name])
        return copy

    def _cell(self, cell: CellType) -> CellType:
        if id(cell) not in self._cells:
            try:
                held = cell.cell_contents
            except ValueError:  # not assigned yet
                return cell
            if (made := self.replace(held)) is held:
                return cell
            self._cells.setdefault(id(cell), (cell, CellType(made), made))
        return self._cells[id(cell)][1]


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def escaped(error: BaseException) -> TraceError | None:
    """Our own error, if NumPy hid it behind one of its own."""
    cause = error.__cause__ or error.__context__
    return cause if type(error) is ValueError and isinstance(cause, TraceError) else None
