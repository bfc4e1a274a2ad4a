"""The float32 ops: those that Mosaic has, and those that are written in terms of them."""

import functools
from collections.abc import Callable

from ....elementary.expansions import EXPANSIONS
from ....ir.registers import Reg

_NATIVE = {
    "arith": "addf subf mulf divf remf negf maximumf minimumf",
    "math": "absf atan2 ceil cos erf exp exp2 floor log log1p powf round roundeven rsqrt sin sqrt "
    "tan tanh trunc",
}
_ON_INTEGERS = ("arith.ceildivsi", "arith.floordivsi", "math.ipowi")


def _native(name: str, x: Reg, *others: Reg) -> Reg:
    return x.apply(name, *others)


def _own(name: str, *operands: Reg) -> Reg:
    return FUNCTIONS[name](*operands)


FUNCTIONS: dict[str, Callable[..., Reg]] = {
    name: functools.partial(expansion, _own)
    for name, expansion in EXPANSIONS.items()
    if name not in _ON_INTEGERS
}
FUNCTIONS["vector.fma"] = FUNCTIONS["math.fma"]
for _dialect, _names in _NATIVE.items():
    for _name in _names.split():
        FUNCTIONS[f"{_dialect}.{_name}"] = functools.partial(_native, f"{_dialect}.{_name}")
