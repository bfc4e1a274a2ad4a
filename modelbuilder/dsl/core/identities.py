"""Answers `is` about arguments, whose traced values are not the caller's objects."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...errors import TraceError


class Identity(NamedTuple):
    """What a trace has assumed: whether an argument is an earlier one, or else is a constant."""

    leaf: int
    other: int | None
    constant: Any
    holds: bool

    def fits(self, leaves: Sequence[Any]) -> bool:
        other = self.constant if self.other is None else leaves[self.other]
        return (leaves[self.leaf] is other) == self.holds


class Arguments:
    """A call's leaves, and what stands for each in the trace."""

    def __init__(self, leaves: Sequence[Any] = (), traced: Sequence[Any] = ()) -> None:
        self.assumed: list[Identity] = []
        self._leaves, self._traced = leaves, traced

    def _places(self, value: Any) -> list[int]:
        """A leaf that stands for itself is a constant."""
        pairs = enumerate(zip(self._traced, self._leaves, strict=True))
        return [leaf for leaf, (x, given) in pairs if x is value and x is not given]

    def are_same(self, left: Any, right: Any) -> bool:
        first, second = self._places(left), self._places(right)
        if not first and not second:
            return left is right
        leaves, constant = self._leaves, right if first else left
        if isinstance(constant, np.ndarray):  # which a view stands for, if it is captured
            constant = getattr(constant, "original", constant)
        if first and second:
            pairs = [(max(i, j), min(i, j)) for i in first for j in second]
            found = [Identity(i, j, None, leaves[i] is leaves[j]) for i, j in pairs]
        else:
            alike = (i for i in first or second if type(leaves[i]) is type(constant))
            found = [Identity(i, None, constant, leaves[i] is constant) for i in alike]
        if len({x.holds for x in found}) > 1:
            message = "`is` cannot tell apart two written arguments that view the same memory"
            raise TraceError(message, fix="Pass the very same array for both, or a copy.")
        known = {(x.leaf, x.other, id(x.constant)) for x in self.assumed}
        fresh = (x for x in found if (x.leaf, x.other, id(x.constant)) not in known)
        self.assumed += [x for x in fresh if x.leaf != x.other]
        return any(x.holds for x in found)

    def id_of(self, value: Any) -> int:
        """`id(value)`, which is equal for arguments that are one object."""
        kinds = {type(self._leaves[leaf]) for leaf in self._places(value)}
        pairs = zip(self._traced, self._leaves, strict=True)
        alike = (x for x, given in pairs if type(given) in kinds)
        return id(next((x for x in alike if self.are_same(x, value)), value))
