"""`%` on a string, which would ask a traced number for its value."""

import re
from typing import Any

from ...core.values import Scalar
from ...flow.raising import InMessage, in_message
from .python_builtins import STAND_INS

_CONVERSION = re.compile(r"%([-+ #0]*)(\d*)(\.\d+)?([^%])|%%")


def interpolated(template: str, given: Any) -> str:
    """`template % given`, where each traced number goes through `format`."""
    values = list(given) if isinstance(given, tuple) else [given]
    places = iter(range(len(values)))

    def converted(match: re.Match[str]) -> str:
        at = next(places, None) if match[4] else None
        if at is None or not isinstance(values[at], Scalar | InMessage):
            return match[0]
        values[at] = _formatted(values[at], *match.groups(""))
        return "%s"

    is_simple = all(x[4] not in ("(", "*", ".") for x in _CONVERSION.finditer(template))
    if not is_simple or not any(isinstance(x, Scalar | InMessage) for x in values):
        return template % given
    return _CONVERSION.sub(converted, template) % tuple(values)


def _formatted(value: Any, flags: str, width: str, precision: str, kind: str) -> str:
    if kind in "diu" and not precision:
        is_deferred = isinstance(value, InMessage)
        whole = STAND_INS[int](value.value if is_deferred else value)
        value, kind = in_message(whole) if is_deferred else whole, "d"
    if kind not in "deEfFgGxXo" or (precision and kind in "dxXo"):
        return f"%{flags}{width}{precision}{kind}" % value
    sign = "+" if "+" in flags else " " * (" " in flags)
    align, zero = ("<", "") if "-" in flags else ("", "0" * ("0" in flags))
    return format(value, f"{align}{sign}{'#' * ('#' in flags)}{zero}{width}{precision}{kind}")
