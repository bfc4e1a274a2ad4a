"""Traces a function that has no source, and so cannot be rewritten.

It runs as a copy whose globals hold stand-ins. Its loops unroll, and its conditions must be known.
NumPy itself and the user's own functions are never changed.
"""

import functools
import gc
import sys
import sysconfig
from collections.abc import Callable
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from ....errors import TraceError
from ...core import ownership
from ...flow import attempts, successors
from .. import captures, purity
from ..rewriter import source
from ..stand_ins import numpy_stand_ins, python_builtins
from . import frames, snapshots

Callee = Callable[[Any], Callable[..., Any]]

_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
_NOTE = "has no source code, so Python's own if, while and range cannot be compiled in it."


def traced(function: FunctionType, callee: Callee) -> Callable[..., Any]:
    """`function` as a kernel calls it. `callee` is the hook for the functions that it names."""

    def call(*args: Any, **kwargs: Any) -> Any:
        attempts.prefer_python("a function that has no source")
        attempts.current().needs_lengths = True
        _require_no_key(*args, *kwargs.values(), *gc.get_referents(*function.__closure__ or ()))
        before = snapshots.state_of([function, args, kwargs]) if ownership.in_region() else None
        try:
            with _Copies(callee) as copies:
                result = copies.of(function)(*args, **kwargs)
        except TraceError as error:
            if "is not known yet" in error.args[0] and _NOTE not in error.fix:
                error.fix = f"{error.fix} '{function.__name__}' {_NOTE}".strip()
            raise
        if before and snapshots.has_changed(before):
            raise ownership.changed(f"something that '{function.__name__}' can reach")
        return result

    return call


def _require_no_key(*values: Any) -> None:
    if successors.holds_a_key(*values):
        raise successors.refusal("a function that has no source")


class _TypeMeta(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return python_builtins.STAND_INS[type](*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, type)


class _Type(type, metaclass=_TypeMeta):
    def __class_getitem__(cls, item: Any) -> Any:
        return type[item]


class _NumPy:
    def __getattr__(self, name: str) -> Any:
        value = getattr(np, name)
        # Unless it is being called, it has to be the thing itself: a dtype, or a key of a dict.
        is_called = callable(value) and frames.is_being_called(sys._getframe(1))
        if is_called or numpy_stand_ins.is_constructor(value):
            return numpy_stand_ins.find(value) or value
        is_part = name in ("random", "fft")
        return _Module(value, lambda x: numpy_stand_ins.find(x) or x) if is_part else value


class _Module:
    """A module whose functions get stand-ins too."""

    def __init__(self, module: ModuleType, replace: Callable[[Any], Any]) -> None:
        self.__wrapped__, self.__replace = module, replace

    def __getattr__(self, name: str) -> Any:
        return self.__replace(getattr(self.__wrapped__, name))


def _is_the_users(value: Any) -> bool:
    return isinstance(value, FunctionType) and not purity.is_library(
        value.__globals__.get("__name__")
    )


class _Copies:
    """The copies for one call. On exit, what they assigned to globals is passed on."""

    def __init__(self, callee: Callee) -> None:
        self._callee = callee
        self._made: dict[int, tuple[Any, Any]] = {}
        # By the id of the real globals: those, their copy, and the copy as we last left it.
        self._globals: dict[int, tuple[dict[str, Any], dict[str, Any], dict[str, Any]]] = {}
        self._cells: dict[int, tuple[CellType, CellType, Any]] = {}

    def __enter__(self) -> "_Copies":
        return self

    def __exit__(self, *exception: object) -> None:
        for real, copy, given in self._globals.values():
            real.update({k: v for k, v in copy.items() if k not in given or given[k] is not v})
        for cell, copied, held in self._cells.values():
            if copied.cell_contents is not held:
                cell.cell_contents = copied.cell_contents

    def _replace(self, value: Any) -> Any:
        """The stand-in for `value`, which is usually `value` itself."""
        if id(value) in self._made:
            return self._made[id(value)][1]
        made = captures.constant(value)
        if value is np:
            made = _NumPy()
        elif numpy_stand_ins.is_constructor(value):
            made = numpy_stand_ins.traced_version(value)
        elif isinstance(value, ModuleType) and not purity.is_library(value.__name__):
            if not (vars(value).get("__file__") or _INSTALLED[0]).startswith(_INSTALLED):
                made = _Module(value, self._replace)
        elif _is_the_users(value):
            if source.definition_of(value) is None:
                return self.of(value)
            made = functools.wraps(value)(lambda *a, **k: self._call(value, *a, **k))
        elif isinstance(value, MethodType) and _is_the_users(value.__func__):
            made = MethodType(self._replace(value.__func__), value.__self__)
        elif type(value) is functools.partial:
            keywords = {key: self._replace(x) for key, x in value.keywords.items()}
            made = functools.partial(
                self._replace(value.func), *map(self._replace, value.args), **keywords
            )
        self._made[id(value)] = (value, made)
        return made

    def _call(self, function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
        result = self._callee(function)(*args, **kwargs)
        _require_no_key(result, *args, *kwargs.values())
        return result

    def of(self, function: FunctionType) -> FunctionType:
        real = function.__globals__
        if id(real) not in self._globals:
            hooked = {f.__name__: self._callee(f) for f in (isinstance, len, min, max)}
            start = hooked | {"type": _Type} | real
            self._globals[id(real)] = (real, start, dict(start))
        _, names, given = self._globals[id(real)]
        self._made[id(function)] = (function, function)  # in case its closure holds itself
        closure = tuple(map(self._cell, function.__closure__ or ()))
        defaults = tuple(map(self._replace, function.__defaults__ or ()))
        copy = FunctionType(function.__code__, names, function.__name__, defaults, closure)
        copy.__kwdefaults__, copy.__dict__ = function.__kwdefaults__, function.__dict__
        self._made[id(function)] = (function, copy)
        for name in (x for code in source.nested_code(function.__code__) for x in code.co_names):
            if name in real and names.get(name) is real[name]:
                names[name] = given[name] = self._replace(real[name])
        return copy

    def _cell(self, cell: CellType) -> CellType:
        if id(cell) not in self._cells:
            try:
                held = cell.cell_contents
            except ValueError:  # not assigned yet
                return cell
            if (made := self._replace(held)) is held:
                return cell
            self._cells.setdefault(id(cell), (cell, CellType(made), made))
        return self._cells[id(cell)][1]
