"""Text that is made from a traced value, which has a placeholder where the value will be.

`print` and `raise` fill those in when the program runs. Whatever would read one is refused.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from ...errors import TraceError
from ...ir import trace

_PLACEHOLDER = re.compile(r"(<\w+ (?:bool|[a-z]+\d+)(?:\[[^<>]*\])?)(?: #(\d+))?>")
# The methods of a string whose results are no less right than the string.
_HARMLESS = {"center", "format", "format_map", "join", "ljust", "rjust"}
_READERS = "contains eq ge getitem gt hash iter le len lt ne"


class Field(NamedTuple):
    value: Any
    spec: str
    placeholder: str


class _Fields(dict[str, Field]):
    """By the number in the placeholder."""


class Text(str):
    """A string with placeholders. It can be joined to others, and passed on."""

    def __format__(self, spec: str) -> str:
        return super().__format__(spec) if "." not in spec else refuse("cutting it short")

    def __bool__(self) -> bool:
        return True


def refuse(use: str) -> Any:
    message = f"text that is made from a traced value is not known yet, and {use} needs it"
    raise TraceError(message, fix="Return the value, and format it outside the kernel.")


def _reader(name: str) -> Callable[..., Any]:
    def method(self: str, *args: Any, **kwargs: Any) -> Any:
        if trace.is_tracing():
            refuse(f"str.{name}")
        return getattr(str, name)(self, *args, **kwargs)

    return method


for _name in {x for x in dir(str) if x[0] != "_"} - _HARMLESS:
    setattr(Text, _name, _reader(_name))
for _name in _READERS.split():
    setattr(Text, f"__{_name}__", _reader(f"__{_name}__"))


def has_placeholder(text: str) -> bool:
    return _PLACEHOLDER.search(text) is not None


def guarded(text: str) -> str:
    """`text`, which cannot be read if it has a placeholder."""
    return Text(text) if has_placeholder(text) else text


def plain(value: Any) -> Any:
    """`value` for whoever shows it now, if it is text."""
    return _PLACEHOLDER.sub(r"\1>", str(value)) if isinstance(value, Text) else value


def field(value: Any, spec: str, placeholder: str) -> Text:
    """What stands for `format(value, spec)`. The value must never change."""
    number = str(next(trace.clock))
    trace.current().note(_Fields)[number] = Field(value, spec, placeholder)
    return Text(f"{placeholder[:-1]} #{number}>")


def parts(text: str) -> list[str | Field]:
    fields, (head, *rest) = trace.current().note(_Fields), _PLACEHOLDER.split(str(text))
    found: list[str | Field] = [head]
    for start, number, tail in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        found += [fields.get(number) or start + ">", tail]
    return found
