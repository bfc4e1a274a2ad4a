"""Errors that point at the user's line."""

import functools
import linecache
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import NamedTuple

import numpy as np

_SITE = os.path.dirname(os.path.dirname(np.__file__))
_LIBRARIES = (
    os.path.dirname(__file__) + os.sep,
    *(os.path.join(_SITE, name, "") for name in ("numpy", "scipy")),
)
_PYTHONS = (os.path.join(os.path.dirname(functools.__file__), ""), "<frozen ")


class Where(NamedTuple):
    file: str
    line: int


@functools.cache  # asked for each frame of each op
def is_library_file(file: str) -> bool:
    is_jax = os.path.join("jax", "_src", "") in file  # it calls kernels for the user
    is_pythons = file.startswith(_PYTHONS) and "-packages" not in file
    return is_jax or is_pythons or file.startswith(_LIBRARIES)


class _Definition(threading.local):
    # While a kernel is traced: the frame that called it, and the line that defines it.
    lines: tuple[FrameType, Where] | None = None


_definition = _Definition()


def _user_frame() -> FrameType:
    frame: FrameType = sys._getframe(1)
    while frame.f_back and is_library_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def user_line() -> Where:
    """The innermost line on the call stack that is not in this package, Python, NumPy or SciPy."""
    frame = _user_frame()
    if _definition.lines and frame is _definition.lines[0]:
        return _definition.lines[1]
    return Where(frame.f_code.co_filename, frame.f_lineno or 0)


def located_at(function: object) -> AbstractContextManager[None]:
    """Puts the definition of a user's `function` in place of the line that calls it.

    So its module is the same wherever it is called from, and is found in the disk cache.
    """
    code = getattr(function, "__code__", None)
    return located(code and Where(code.co_filename, code.co_firstlineno))


@contextmanager
def located(where: Where | None) -> Iterator[None]:
    """Puts `where`, if it is in the user's code, in place of the user's present line."""
    previous = _definition.lines
    if where and not is_library_file(where.file):
        _definition.lines = _user_frame(), where
    try:
        yield
    finally:
        _definition.lines = previous


class ModelBuilderError(Exception):
    """The base of every error: what arrived, the user's line, and how to fix it."""

    def __init__(self, message: str, *, fix: str = "", where: Where | None = None) -> None:
        super().__init__(message)
        self.fix = fix
        self.where = where or user_line()

    def __str__(self) -> str:
        file, line = self.where
        place = f"{os.path.basename(file)}:{line}    {linecache.getline(file, line).strip()}"
        return "\n  ".join(filter(None, [self.args[0], place.rstrip(), self.fix]))


class TraceError(ModelBuilderError, TypeError):
    """Python did something that a trace cannot record, or a value has the wrong type."""


class ShapeError(ModelBuilderError, ValueError):
    """Shapes do not fit together, or an array cannot be used as it was passed."""


class BoundsError(ModelBuilderError, IndexError):
    """An index is outside its array."""


class UnsupportedError(ModelBuilderError, NotImplementedError):
    """The language, or the chosen back end, does not have this operation."""


class BackendError(ModelBuilderError, RuntimeError):
    """A back end is missing, or failed to compile or run a program."""


# Where NumPy or Python raise one of their own classes, so do we.
class AxisError(ShapeError, IndexError):
    pass


class DomainError(ModelBuilderError, ValueError):
    pass


class RangeError(ModelBuilderError, OverflowError):
    pass


class DivisionError(ModelBuilderError, ZeroDivisionError):
    pass


class AllocationError(ModelBuilderError, MemoryError):
    pass


class LinAlgError(ModelBuilderError, np.linalg.LinAlgError):
    pass


class MatrixShapeError(ShapeError, np.linalg.LinAlgError):
    pass


# By name: a class for each exception of the user's that a check raises. See dsl/flow/raising.py.
USERS_ERRORS: dict[str, type[ModelBuilderError]] = {}


def error_class(name: str) -> type[ModelBuilderError]:
    """The error that a run-time check names."""
    found = USERS_ERRORS.get(name) or globals().get(name)
    is_ours = isinstance(found, type) and issubclass(found, ModelBuilderError)
    return found if is_ours else BackendError  # type: ignore[return-value]
