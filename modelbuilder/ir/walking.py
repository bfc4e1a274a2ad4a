"""Rule tables: each back end is a dict from an op's name to the function that handles it."""

from collections.abc import Callable
from typing import Any, TypeVar

Rule = TypeVar("Rule", bound=Callable[..., Any])


class RuleTable(dict[str, Callable[..., Any]]):
    def register(self, *names: str) -> Callable[[Rule], Rule]:
        """A decorator that makes a function the rule for these ops."""

        def add(function: Rule) -> Rule:
            self.update(dict.fromkeys(names, function))
            return function

        return add
