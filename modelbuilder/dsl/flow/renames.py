"""A container that a join carries is copied, so nothing may tell the copy from the original."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ...errors import TraceError
from ...ir import trace
from . import moves, successors

_FIX = "Copy it where it gets its second name."


class _Rename(NamedTuple):
    serial: int
    old: Any
    new: Any


class _Renames(list[_Rename]):
    pass


def note(old: Any, new: Any) -> None:
    renames = trace.current().note(_Renames)
    renames.append(_Rename(next(trace.clock), old, new))
    trace.on_discard(renames.pop)


def forbid(old: Any) -> None:
    message = "a container is used after a loop or a branch has renamed it"
    successors.forbid(old, TraceError(message, fix=_FIX))


def require_distinct(containers: Sequence[Any]) -> None:
    """Each of these is about to be copied for a name of its own."""
    if len({*map(id, containers)}) < len(containers):
        raise TraceError("two names share a container on some paths only", fix=_FIX)


def require_unwritten(began: int, carried: Iterable[Any] = ()) -> None:
    """Code that began then will run again, and meet the older containers that it has renamed.

    Those that it `carried` are no such case, since they are given new items first.
    """
    renames = [x for x in trace.current().note(_Renames) if x.serial > began]
    own, shared = {*map(id, carried)}, dict[int, Any]()
    for _, old, new in renames:
        home = moves.home_of(old)
        if id(old) in shared or (home and home.serial < began and id(old) not in own):
            shared |= {id(old): old, id(new): new}
    if any(moves.is_written(container, began) for container in shared.values()):
        message = "two names share a container from one iteration to the next, and it is changed"
        raise TraceError(message, fix=_FIX)
