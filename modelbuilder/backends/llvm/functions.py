"""What the parts of the native runtime are written with. They need only libc and pthreads."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from ...ir import scf, symbolic
from ...ir.mlir import ir
from ...ir.registers import Reg
from ...ir.routines import MAX_CHECK_VALUES
from ...ir.trace import create, emit, new_block
from . import unit
from .pointers import ALIGNMENT, Pointer
from .unit import ret

ERROR_WORDS = 1 + MAX_CHECK_VALUES  # the site's number plus one, then its values


@contextmanager
def define(
    name: str, result: Any, arguments: Sequence[Any], *, internal: bool = False
) -> Iterator[list[Any]]:
    """Defines a C function. Its types are dtypes or Pointer, and a result of None is void."""
    types = [type_ for argument in arguments if (type_ := unit.native_type(argument))]
    with unit.function(name, unit.native_type(result), types, internal=internal) as values:
        yield [
            Pointer(v) if t is Pointer else Reg(v, t)
            for v, t in zip(values, arguments, strict=True)
        ]
        if result is None:
            ret()


def define_words(name: str, count: int) -> None:
    """Defines a private array of zeroed 64-bit words."""
    type_ = ir.Type.parse(f"!llvm.array<{count} x i64>")
    attributes = {"linkage": ir.Attribute.parse("#llvm.linkage<internal>"), "alignment": ALIGNMENT}
    with ir.InsertionPoint(unit.current().module.body):
        op = create("llvm.mlir.global", [], [], 1, sym_name=name, global_type=type_, **attributes)
    with new_block(op):
        create("llvm.return", [emit("llvm.mlir.zero", [], type_)])


def count_to(stop: Reg) -> AbstractContextManager[symbolic.Index]:
    """A loop from zero, whose end is a register."""
    return scf.loop(0, symbolic.from_reg(stop))
