"""Turns the errors that Python raises about traced values into errors of ours."""

import os
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

from ... import errors
from ...errors import ModelBuilderError, TraceError, UnsupportedError, Where, is_library_file
from . import values

_PACKAGE = os.path.dirname(errors.__file__)
_RELAYS = tuple(
    os.path.join(_PACKAGE, *path) for path in (["api"], ["dsl", "python"], ["dsl", "flow"])
)
_CLASSES: dict[type, type[ModelBuilderError]] = {
    AttributeError: values.UnsupportedAttributeError,
    IndexError: errors.BoundsError,
    OverflowError: errors.RangeError,
    TypeError: TraceError,
    ValueError: errors.DomainError,
    ZeroDivisionError: errors.DivisionError,
}
_NOUNS = {
    "traced array": "Array|Tensor|MemRef|Labelled|Buffer|Value|_Sized",
    "traced number": "Scalar",
    "vector": "Vector",
    "traced sparse matrix": "Sparse|CSR|CSC|COO",
    "compiled loop": "Repetition",
}


class NoTracedFormError(UnsupportedError, TraceError):
    """A library's function that only works on real arrays."""


@contextmanager
def translated() -> Iterator[None]:
    """What the user's own code raises, about anything else, is left as it is."""
    try:
        yield
    except Exception as error:
        if (ours := _translation(error)) is None:
            raise
        raise ours.with_traceback(error.__traceback__) from None


def _translation(error: Exception) -> ModelBuilderError | None:
    steps = list(traceback.walk_tb(error.__traceback__))
    users = [i for i, (frame, _) in enumerate(steps) if not is_library_file(_file(frame))]
    frame, line = steps[users[-1] if users else 0]
    where = Where(_file(frame), line) if users else None
    below = [frame for frame, _ in steps[users[-1] + 1 if users else 0 :]]
    ours = [x for x in below if _file(x).startswith(_PACKAGE) and not _file(x).startswith(_RELAYS)]
    if ours and ours[0].f_code.co_name == "__array__" and (name := _scipy_function(below)):
        fix = "Write it with NumPy's functions, or call it outside the kernel."
        return NoTracedFormError(f"{name} is not supported on traced values", fix=fix, where=where)
    if type(error) not in _CLASSES:
        return None
    message = str(error)
    for noun, classes in _NOUNS.items():
        message = re.sub(rf"\b(?:{classes})\.(\w+)", rf"the {noun}'s \1", message)
        message = re.sub(rf"'(?:{classes})'|(?<=type )(?:{classes})\b", f"'{noun}'", message)
    if not ours and message == str(error):
        return None
    return _CLASSES[type(error)](message, where=where)


def _file(frame: FrameType) -> str:
    return frame.f_code.co_filename


def _scipy_function(frames: Sequence[FrameType]) -> str | None:
    """The public name of the first of SciPy's functions to be entered, or about to be."""
    for frame in frames:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("scipy."):
            wrapped = (frame.f_locals.get(name) for name in frame.f_code.co_freevars)
            names = [(getattr(x, "__module__", ""), getattr(x, "__name__", "")) for x in wrapped]
            for home, name in [(module, frame.f_code.co_qualname), *names]:
                public, first = re.sub(r"\._.*", "", home or ""), name.partition(".")[0]
                if public.startswith("scipy.") and first in vars(sys.modules[public]):
                    return f"{public}.{name}"
    return "this function of SciPy's" if any("scipy" in _file(x) for x in frames) else None
