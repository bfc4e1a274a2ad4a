"""Every public name and parameter of version 0.1 is still there, and means what it did."""

import inspect
import operator
from pathlib import Path

import pytest

import modelbuilder as mb

# Each line is a name, then its parameters, if it has any that can be inspected.
RELEASED = [
    line.split("\t") for line in Path(__file__).with_suffix(".tsv").read_text().splitlines()
]
P = inspect.Parameter
MARKS = {P.POSITIONAL_ONLY: "/", P.VAR_POSITIONAL: "*", P.KEYWORD_ONLY: ":", P.VAR_KEYWORD: "**"}


def spelled(parameter):
    """Such as `axis=-1`. `/x` is given only by position, and `:x` only by name."""
    default = parameter.default
    is_plain = isinstance(default, bool | int | float | str | tuple | None)
    ending = "" if default is P.empty else f"={default!r}" if is_plain else "=..."
    return f"{MARKS.get(parameter.kind, '')}{parameter.name}{ending}"


def is_kept(old, position, signature):
    parameters = list(signature.parameters.values())
    name, has_default, default = old.lstrip("/*:").partition("=")
    if old.startswith("*"):
        return any(MARKS.get(x.kind) == old.removesuffix(name) for x in parameters)
    if old.startswith(":"):
        new = signature.parameters.get(name)
    else:
        new = parameters[position] if position < len(parameters) else None
    if new is None or (has_default and spelled(new).partition("=")[2] != default):
        return False
    kinds = {"/": [P.POSITIONAL_ONLY], ":": [P.KEYWORD_ONLY]}.get(old[0], [])
    return new.kind in (P.POSITIONAL_OR_KEYWORD, *kinds) and (old[0] == "/" or new.name == name)


@pytest.mark.parametrize("owner", sorted({line[0].rpartition(".")[0] for line in RELEASED}))
def test_released_calls_still_bind(owner):
    broken = []
    for path, *parameters in (line for line in RELEASED if line[0].rpartition(".")[0] == owner):
        found = operator.attrgetter(path)(mb)
        if parameters:
            signature = inspect.signature(found)
            broken += [(path, x) for i, x in enumerate(parameters) if not is_kept(x, i, signature)]
            names = {x.lstrip("/*:").partition("=")[0] for x in parameters}
            added = list(signature.parameters.values())[len(parameters) :]
            broken += [(path, x) for x in added if x.name not in names and _is_required(x)]
    assert not broken


def _is_required(parameter):
    return parameter.default is P.empty and not spelled(parameter).startswith("*")


def test_the_attributes_of_a_builder():
    names = "context loc module symbol_table index i1 i8 i16 i32 i64 f16 bf16 f32 f64".split()
    assert all(hasattr(mb.ModelBuilder(), name) for name in names)
