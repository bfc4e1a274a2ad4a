"""An exception in a region becomes a check, so that it is raised only if the program gets there."""

import ast
import contextlib
import linecache
import re
import traceback
from dataclasses import dataclass, field
from typing import Any, TypeGuard

import numpy as np

from ... import errors
from ...errors import BackendError, ModelBuilderError, TraceError, UnsupportedError, Where
from ...ir import dtypes, routines, symbolic, trace
from ...ir.dtypes import BOOL, F64, I64
from ...ir.mlir import ir
from ...ir.registers import Reg
from ..core import text
from ..core.values import Scalar
from . import attempts

_NUMBER = re.compile(r"<(bool|u?int\d+|float\d+):(.*?):(-?\d+)>")  # a check's values are 64 bits

_raisers: dict[tuple[Any, ...], type[ModelBuilderError]] = {}


class Unreachable(BaseException):
    """Ends a path that has called a function which does not return to it."""


@dataclass
class _Raised:
    errors: list[tuple[BaseException, Where]] = field(default_factory=list)


class InMessage:
    """A traced number in a message. The kernel is not specialised on it."""

    def __init__(self, value: Scalar) -> None:
        self.value = value

    def __format__(self, spec: str) -> str:
        return text.field(self.value, spec, self.value._placeholder)

    def __repr__(self) -> str:
        return format(self)


def in_message(value: Any) -> Any:
    """What to format in place of `value`, in the message of an exception."""
    if isinstance(value, tuple):
        return tuple(map(in_message, value)) if type(value) is tuple else value
    return InMessage(value) if isinstance(value, Scalar) else value


def raised(error: Any) -> Any:
    """Notes that the user's own `raise` statement is about to raise `error`."""
    error = error() if isinstance(error, type) and issubclass(error, BaseException) else error
    if trace.is_tracing():
        trace.current().note(_Raised).errors.append((error, errors.user_line()))
    return error


def _raised_at(error: BaseException) -> Where | None:
    return next((at for other, at in trace.current().note(_Raised).errors if other is error), None)


def is_the_users(error: BaseException) -> bool:
    return _raised_at(error) is not None and not attempts.is_abandoned(error)


def needs_values(error: BaseException) -> bool:
    """Whether the message of `error` has traced numbers in it."""
    return is_the_users(error) and any(map(_is_number, text.parts(str(error))))


def _is_number(part: str | text.Field) -> TypeGuard[text.Field]:
    return isinstance(part, text.Field) and isinstance(part.value, Scalar)


def defer(error: BaseException) -> None:
    """Emits a check that always fails with `error`. Raises it now if it is about the trace."""
    if isinstance(error, Unreachable):
        return
    where = _raised_at(error)
    if attempts.is_abandoned(error) or not (where or _is_about_values(error)):
        raise error
    if any(isinstance(error, classes()) for classes in attempts.current().handlers):
        message = f"a {type(error).__name__} that the data decides cannot be caught in a kernel"
        raise TraceError(message, fix="Test the condition with an if.", where=where) from error
    parts = text.parts(error.args[0] if _is_ours(error) else str(error))
    message, values = _template(parts)
    class_ = type(error) if _is_ours(error) else _raiser(error, len(parts) > 1)
    routines.check(Reg.of(False, BOOL), class_, message, *values)
    where = where or getattr(error, "where", None) or _last_line(error)
    *_, check = ir.InsertionPoint.current.block.operations
    check.location = ir.Location.file(*where, 0)


def _is_ours(error: BaseException) -> TypeGuard[ModelBuilderError]:
    return errors.error_class(type(error).__name__) is type(error)


def _last_line(error: BaseException) -> Where:
    lines = traceback.walk_tb(error.__traceback__)
    places = [Where(frame.f_code.co_filename, line) for frame, line in lines]
    return next((x for x in places[::-1] if not errors.is_library_file(x.file)), places[-1])


def _raiser(error: BaseException, has_fields: bool) -> type[ModelBuilderError]:
    """A class that a check can name. Calling it as back ends do gives a copy of `error`."""
    class_, args, attributes = type(error), error.args, dict(vars(error))

    def copy(_: type, message: str, where: Where | None = None) -> BaseException:
        made = class_.__new__(class_)
        made.args = (_NUMBER.sub(_decoded, message),) if has_fields else args
        vars(made).update(attributes)
        return _with_frame(made, where) if where else made

    key = class_, has_fields or repr(args), repr(attributes)
    if key not in _raisers:
        name = (
            f"{class_.__name__}.{sum(other[0].__name__ == class_.__name__ for other in _raisers)}"
        )
        _raisers[key] = errors.USERS_ERRORS[name] = type(
            name, (ModelBuilderError,), {"__new__": copy}
        )
    return _raisers[key]


def _with_frame(error: BaseException, where: Where) -> BaseException:
    """`error`, with a traceback that ends at the line of its `raise`."""
    line = linecache.getline(*where).rstrip()
    tree = ast.parse("raise error")
    for node in (tree.body[0], *ast.iter_child_nodes(tree.body[0])):
        vars(node).update(lineno=where.line, end_lineno=where.line)
        vars(node).update(col_offset=len(line) - len(line.lstrip()), end_col_offset=len(line))
    with contextlib.suppress(BaseException):
        exec(compile(tree, where.file, "exec").replace(co_name="<kernel>"), {"error": error})
    return error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)


def _decoded(match: re.Match[str]) -> str:
    dtype, spec, bits = np.dtype(match[1]), match[2], np.int64(match[3])
    return format((bits if dtype.kind in "biu" else bits.view(F64)).astype(dtype), spec)


def _is_about_values(error: BaseException) -> bool:
    """Whether Python would raise `error` too. Where Python can run the code, it is asked."""
    if isinstance(error, TraceError | UnsupportedError | BackendError) or attempts.can_fall_back():
        return False
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_pythons = not errors.is_library_file(frame.f_code.co_filename)
    is_pythons |= frame.f_globals["__name__"].endswith((".operators", ".places"))  # a hook did it
    is_common = isinstance(error, ArithmeticError | LookupError | UnboundLocalError)
    return isinstance(error, ModelBuilderError) or (is_pythons and is_common)


def _template(parts: list[str | text.Field]) -> tuple[str, list[symbolic.Index]]:
    """A check's message, and the values of its fields."""
    message, values = "", list[symbolic.Index]()
    for part in parts:
        if not _is_number(part):
            message += routines.literal(getattr(part, "placeholder", part))
        elif len(values) == routines.MAX_CHECK_VALUES or part.value.dtype.kind == "c":
            message += "?"
        else:
            dtype, spec = dtypes.widened(part.value.dtype), routines.literal(part.spec)
            reg = part.value._reg.cast(I64 if dtype.kind in "biu" else F64).bitcast(I64)
            values.append(symbolic.from_reg(reg))
            message += "{}" if dtype.kind == "i" and not spec else f"<{dtype}:{spec}:{{}}>"
    return message, values
