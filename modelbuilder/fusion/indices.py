"""Code for sizes and indices, which every target needs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ..ir import scf, symbolic
from ..ir.dtypes import F64, I64, DType
from ..ir.registers import Reg
from ..ir.symbolic import Index, Shape, to_reg


def to_i64(x: Index | Reg) -> Reg:
    if isinstance(x, int):
        return Reg.of(x, I64)
    return (x if isinstance(x, Reg) else to_reg(x)).cast(I64)


def byte_count(dtype: DType, shape: Shape) -> Reg:
    """The size of an array, or 2**62 if that is less. Its true size might overflow."""
    estimate = Reg.of(dtype.itemsize, F64)
    for size in shape:
        estimate *= to_i64(size).cast(F64)
    return (estimate < 2.0**62).select(to_i64(symbolic.product(shape) * dtype.itemsize), 2**62)


def unravel(position: Index, extents: Shape) -> list[Index]:
    """The indices of a row-major position."""
    indices: list[Index] = []
    for extent in reversed(extents[1:]):
        indices.insert(0, position % extent)
        position //= extent
    return [position, *indices][: len(extents)]


@contextmanager
def nest(extents: Shape) -> Iterator[list[Index]]:
    """Serial loops, outermost first. Yields their counters."""
    with ExitStack() as stack:
        yield [0 if extent == 1 else stack.enter_context(scf.loop(0, extent)) for extent in extents]
