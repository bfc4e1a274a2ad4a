"""Stops a method that Python calls by itself, such as `__index__`, from meeting a container's key.

It runs as it was written, and would take the key for the container. So while a trace has both keys
and objects of the user's, each call is looked at.
"""

import gc
import sys
from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType, MappingProxyType
from typing import Any

from ...ir import trace
from ..core import hooks
from ..flow import successors
from . import purity
from .rewriter.expressions import RUNTIME

_WRAPPERS = (ChainMap, MappingProxyType)  # these read the dict that they were given, not a copy


@dataclass
class _Watch:
    has_objects: bool = False
    has_begun: bool = False
    refusals: list[Exception] = field(default_factory=list)  # which a library may have caught


def note(value: Any) -> None:
    """Comes before each use of an object."""
    if not purity.is_library(type(value).__module__) and trace.is_tracing():
        trace.current().note(_Watch).has_objects = True
        _begin()
    elif isinstance(value, _WRAPPERS) and successors.holds_a_key(value):
        raise successors.refusal(f"a {type(value).__name__}")


@hooks.key_left.define
def _begin() -> None:
    if (watch := trace.current().note(_Watch)).has_objects and successors.count():
        watch.has_begun = True
        sys.settrace(_on_call)


def _on_call(frame: FrameType, event: str, argument: Any) -> None:
    code = frame.f_code
    if purity.is_library(frame.f_globals.get("__name__")) or code.co_qualname.startswith(RUNTIME):
        return
    given = frame.f_locals.values()
    if successors.holds_a_key(*given, *gc.get_referents(*given)):
        refusals = trace.current().note(_Watch).refusals
        refusals.append(successors.refusal(f"{code.co_qualname}, which Python calls by itself,"))
        trace.on_discard(refusals.pop)
        raise refusals[-1]


@contextmanager
def watching() -> Iterator[None]:
    """Goes around a whole function. A debugger gets its trace function back afterwards."""
    before, watch = sys.gettrace(), trace.current().note(_Watch)
    try:
        yield
    finally:
        if watch.has_begun:
            sys.settrace(before)
        if watch.refusals:
            raise watch.refusals[0]
