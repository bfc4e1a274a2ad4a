"""What depends on memory layout, which a trace does not have: sharing, and byte order.

Whether `x.reshape(-1)` is a view or a copy depends on the strides of `x`, which a trace may not
know. It makes no difference until one of the two is written and the other is then used, so only
that is refused. Where the strides are an argument's, the trace assumes C order and the call checks.
"""

import math
from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np

from ...errors import TraceError, UnsupportedError
from ...ir import mlir, trace
from ...ir.dtypes import DType

Arguments = frozenset[int]


class Layout(NamedTuple):
    """How NumPy would have laid out a cell."""

    row_major: bool = True  # False where it would, or might, have chosen another order
    assumes: Arguments = frozenset()  # that these arguments are in C order


class SharingError(TraceError):
    """A copy stands for an array, and the two can be told apart."""


class Alias:
    """Stands for arrays that certainly share memory with each other."""

    def __init__(self, argument: int | None = None) -> None:
        self.argument = argument
        self.used_at = self.written_at = -1  # serial numbers; a write to a linked one counts
        self._born = next(trace.clock)
        self._home = trace.current().region
        self._loop: trace.Region | None = None  # used in here, which may run again after a write
        # A doubt is the arguments whose order would settle it, or None if nothing would.
        self._links: list[tuple[Alias, Arguments | None]] = []
        self._doubts: set[Arguments | None] = set()

    def link(self, other: "Alias", doubt: Arguments | None) -> None:
        """Notes that NumPy may share memory between the two where the trace does not, or not."""
        self.use(write=False)
        self.join(other, doubt)

    def join(self, other: "Alias", doubt: Arguments | None = None) -> None:
        """`link`, which does not count as a use."""
        for a, b in ((self, other), (other, self)):
            a._save()
            a._links.append((b, doubt))

    def reach(self, ends: Container["Alias"]) -> set["Alias"]:
        """All that this may share memory with, other than by way of `ends`."""
        found, pending = {self}, [self]
        for alias in pending:
            fresh = [] if alias in ends else [x for x, _ in alias._links if x not in found]
            found.update(fresh)
            pending += fresh
        return found

    def is_older(self, serial: float) -> bool:
        return self._born < serial

    def _save(self) -> None:
        state = {"_links": list(self._links), "_doubts": set(self._doubts)}
        trace.on_discard(lambda: vars(self).update(state))

    def use(self, write: bool) -> None:
        if self._doubts:
            self._save()
        while self._doubts:
            _settle(self._doubts.pop())
        self.used_at = next(trace.clock)
        path = trace.current().region.inside(self._home)
        self._loop = next((region for region in path if region.kind != "mb.if_"), self._loop)
        if write:
            self.spoil_others()

    def spoil_others(self, unless_used_since: float = math.inf) -> None:
        """Notes a write. A loop that began at the given serial number may make it again."""
        self.written_at = next(trace.clock)
        if self._links:
            self._spoil(frozenset(), {self}, unless_used_since)
            self._save()
            self._links.clear()

    def _spoil(self, so_far: Arguments | None, seen: "set[Alias]", since: float) -> None:
        for other, step in self._links:
            if other not in seen:
                seen.add(other)
                doubt = None if so_far is None or step is None else so_far | step
                is_read_again = (other._loop and other._loop.open) or (
                    other.is_older(since) and other.used_at > since
                )
                if other.argument is not None or is_read_again:
                    _settle(doubt)
                other._save()
                other._doubts.add(doubt)
                other.written_at = next(trace.clock)
                other._spoil(doubt, seen, since)


def _settle(doubt: Arguments | None) -> None:
    if doubt is None:
        raise SharingError(
            "this array may share memory with another under NumPy, and one of the two is written",
            fix="Call .copy() on the strided reshape, diagonal, window, .real or .imag; on a "
            "slice whose step the data decides; or where "
            "a loop or a branch gives the array another name.",
        )
    function = trace.current().function
    known = mlir.attribute(function, "mb.row_major", [])
    function.attributes["mb.row_major"] = trace.to_attribute(sorted({*known, *doubt}))


def note_byte_order(dtype: Any) -> None:
    """Notes a dtype that the kernel names or captures, before its byte order is dropped."""
    if isinstance(dtype, str | np.dtype) and not np.dtype(dtype).isnative and trace.is_tracing():
        trace.current().function.attributes["mb.swapped"] = trace.to_attribute(True)


def has_swapped() -> bool:
    return "mb.swapped" in trace.current().function.attributes


def require_native(dtype: DType) -> None:
    """Makes sure that arrays of `dtype` have the bits here that they would have under NumPy."""
    if has_swapped():
        raise UnsupportedError("ndarray.view is not supported beside arrays with swapped bytes")
    function = trace.current().function
    known = mlir.attribute(function, "mb.native", [])
    function.attributes["mb.native"] = trace.to_attribute(sorted({*known, dtype.name}))
