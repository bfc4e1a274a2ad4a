"""Rule tables: each back end is a dict from an op's name to the function that handles it."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ..errors import UnsupportedError
from . import mlir, routines

Rule = TypeVar("Rule", bound=Callable[..., Any])


class RuleTable(dict[str, Callable[..., Any]]):
    def register(self, *names: str) -> Callable[[Rule], Rule]:
        """A decorator that makes a function the rule for these ops."""

        def add(function: Rule) -> Rule:
            self.update(dict.fromkeys(names, function))
            return function

        return add


def rule_for(op: mlir.Operation, *tables: Mapping[str, Rule]) -> Rule | None:
    """The first rule for `op` itself, or else the first for its whole dialect, as in "linalg.*"."""
    name = routines.rule_name(op)
    for key in (name, name.partition(".")[0] + ".*"):
        for table in tables:
            if key in table:
                return table[key]
    return None


def steps_of(block: mlir.Block) -> tuple[list[mlir.Operation], mlir.Operation]:
    """A block's ops, and apart from them its terminator, which must not be a branch."""
    *ops, end = mlir.operations(block)
    if len(end.successors):
        raise UnsupportedError(
            f"{end.name} is not supported", fix="Use scf.", where=mlir.where(end)
        )
    return ops, end
