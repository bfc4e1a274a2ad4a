"""A request for a native function that makes a call with no Python in between."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Source = Literal["input", "result", "constant", "step"]


class Ref(NamedTuple):
    """One of the values that a recipe works with."""

    source: Source
    number: int


def pack(*items: Any) -> tuple[Any, ...]:
    return items


@dataclass
class Recipe:
    """The calls that turn a kernel's results, and its inputs, into what Python's function did."""

    constants: list[Any] = field(default_factory=list)
    steps: list[tuple[Callable[..., Any], Sequence[Ref]]] = field(default_factory=list)
    answer: Ref = Ref("step", 0)  # noqa: RUF009  (a tuple)

    def constant(self, value: Any) -> Ref:
        self.constants.append(value)
        return Ref("constant", len(self.constants) - 1)

    def step(self, function: Callable[..., Any], *operands: Ref) -> Ref:
        self.steps.append((function, operands))
        return Ref("step", len(self.steps) - 1)

    def include(self, other: "Recipe", results: Sequence[Ref]) -> Ref:
        """Adds the steps of `other`, with these as its results, and returns its answer."""
        made: list[Ref] = []
        moved = {
            "result": results,
            "constant": list(map(self.constant, other.constants)),
            "step": made,
        }

        def move(ref: Ref) -> Ref:
            return ref if ref.source == "input" else moved[ref.source][ref.number]

        for function, operands in other.steps:
            made.append(self.step(function, *map(move, operands)))
        return move(other.answer)

    def follow(self, inputs: Sequence[Any], results: Sequence[Any]) -> Any:
        made: list[Any] = []
        values = {"input": inputs, "result": results, "constant": self.constants, "step": made}
        for function, operands in self.steps:
            made.append(function(*[values[source][number] for source, number in operands]))
        return values[self.answer.source][self.answer.number]


@dataclass
class Expected:
    """What one object must be: an argument, or something inside one. Numbers are other objects'."""

    class_: type | None = None  # exactly; a parameter's follows from the signature
    known: Sequence[Any] = ()  # at most one object, which is sure to pass `test`
    test: Callable[[Any], Any] | None = None  # gives True itself
    same_as: int | None = None  # an earlier object, which it must be
    apart_from: int | None = None  # an earlier one that it must not be, nor any that that must not
    # For a container: its items, or if it is a dict each key and its value. `opener` gives the
    # tuple, list or dict that holds them, if that is not the object itself, or else None.
    parts: Sequence[int] | None = None
    opener: Callable[[Any], Any] | None = None


@dataclass(frozen=True)
class Shortcut:
    """The function passes a call on to `otherwise`, unless it needs no conversion at all."""

    objects: Sequence[Expected]  # each comes after its container
    arguments: Sequence[int]  # the object that each argument is
    keywords: tuple[str, ...]  # the names of the last arguments
    passed: Sequence[int]  # the object for each of the kernel's parameters
    inputs: Sequence[int]  # and for each of the recipe's inputs
    recipe: Recipe
    otherwise: Callable[..., Any]
