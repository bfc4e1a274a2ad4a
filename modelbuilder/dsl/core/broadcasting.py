"""Broadcasting, also where only the running program knows that a size is 1.

A size that loops or the data decide is then read with a step of 0 or 1. The sizes that a signature
leaves dynamic are taken to be equal instead, so that the results' shapes follow from them.
"""

from collections.abc import Callable, Iterable, Sequence

from ...errors import ShapeError
from ...ir import mlir, routines, structured, symbolic, trace
from ...ir.registers import Reg
from ...ir.structured import Operand
from ...ir.symbolic import Index, Shape, to_reg
from .values import Array, Tensor, Value, describe


def stretches(size: Index) -> bool:
    """Whether an axis is sure to broadcast, being at most 1, as that of `x[:1]` is."""
    return size == 1 if isinstance(size, int) else symbolic.relu(size - 1) == 0


def _may_stretch(size: Index) -> bool:
    """Whether the running program has to see if an axis broadcasts."""
    roles = {symbol.role for symbol in symbolic.leaves(size)}
    if roles <= {"size"} or stretches(size) or symbolic.is_nonnegative(size - 2):
        return False
    state, value = trace.current(), symbolic.to_value(size)
    return state.origin(value) != "constant" or bool(state.evaluate(value) == 1)


def _prefer_fixed(a: Index, b: Index) -> None:
    """Specialises on the number arguments that give two sizes, which makes faster code."""
    state = trace.current()
    if state.has_dynamic_sizes and symbolic.leaves(a) != symbolic.leaves(b):
        values = [symbolic.to_value(size) for size in (a, b)]
        if "data" not in map(state.origin, values) and len({*map(state.evaluate, values)}) > 1:
            raise ShapeError("sizes that number arguments give differ")  # a static trace judges


def _stretch(size: Index, wanted: Index, message: str) -> Index:
    """Makes sure that an axis of `size` broadcasts to `wanted`, and returns the size to go by."""
    if stretches(size):  # it may be empty, if what it stretches to is too
        routines.require([size - symbolic.minimum(wanted, 1)], ShapeError, message, size, wanted)
    elif _may_stretch(size):
        fits = to_reg(size - wanted).eq(0) | to_reg(size).eq(1)
        routines.check(fits, ShapeError, message, size, wanted)
    else:
        return routines.require_equal(size, wanted, ShapeError, message)
    return wanted


def common_size(a: Index, b: Index, problem: Callable[[], str]) -> Index:
    """The size that two axes broadcast to."""
    if a == 1 or b in (1, a):
        return b if a == 1 else a
    if not (stretches(a) or stretches(b)):
        _prefer_fixed(a, b)
    elif stretches(a) and stretches(b):
        return symbolic.minimum(a, b)
    message = routines.literal(problem()) + ": the sizes {} and {} differ"
    yields = [stretches(size) or _may_stretch(size) for size in (a, b)]
    if not all(yields):
        return _stretch(b, a, message) if yields[1] else _stretch(a, b, message)
    x, y = to_reg(a), to_reg(b)
    routines.check(x.eq(y) | x.eq(1) | y.eq(1), ShapeError, message, a, b)
    return symbolic.from_reg(x.eq(1).select(y, x), low=0, high=symbolic.maximum(a, b))


def common_shape(operands: Sequence[Value]) -> Shape:
    def problem() -> str:
        return "cannot broadcast " + " with ".join(map(describe, operands))

    sizes: list[Index] = [1] * max((x.ndim for x in operands), default=0)
    for x in operands:
        for axis, size in enumerate(x._shape, len(sizes) - x.ndim):
            sizes[axis] = common_size(sizes[axis], size, problem)
    return tuple(sizes)


def require_broadcasts(x: Value, shape: Shape) -> None:
    """Makes sure that `x` broadcasts to exactly `shape`, apart from leading axes of size 1."""
    problem = routines.literal(f"cannot broadcast {describe(x)} to the shape {list(shape)}")
    message = problem + ": the sizes {} and {} differ"
    for size in x._shape[: max(x.ndim - len(shape), 0)]:
        routines.require_equal(size, 1, ShapeError, problem)
    for size, wanted in zip(reversed(x._shape), reversed(shape), strict=False):
        if size not in (1, wanted):
            if not stretches(size):
                _prefer_fixed(size, wanted)
            _stretch(size, wanted, message)


def is_late(shape: Shape, other: Shape) -> bool:
    """Whether only the running program can tell that `other` leaves `shape` as it is."""
    pairs = zip(reversed(shape), reversed(other), strict=False)
    return len(other) <= len(shape) and any(b not in (1, a) and _may_stretch(a) for a, b in pairs)


def is_settled(array: Array, shape: Shape) -> bool:
    """Whether a view can stand for `array` broadcast to `shape`."""
    pairs = zip(reversed(array._shape), reversed(shape), strict=False)
    return all(n in (1, wanted) or not (stretches(n) or _may_stretch(n)) for n, wanted in pairs)


def along(array: Array, loops: Iterable[int], extents: Shape) -> Operand:
    """`array` as an operand with one of `loops` for each axis. It must broadcast to their extents.

    A negative loop stands for a leading axis of size 1.
    """
    pairs = zip(loops, array._shape, strict=True)
    walked = [None if loop < 0 or stretches(size) else loop for loop, size in pairs]
    late = {
        axis: extents[loop]
        for axis, (loop, size) in enumerate(zip(walked, array._shape, strict=True))
        if loop is not None and size != extents[loop] and _may_stretch(size)
    }
    return (_repeated(array, late) if late else array)._operand().through(walked)


def _repeated(array: Array, sizes: dict[int, Index]) -> Array:
    """`array` with these sizes along some axes, each of which has that size or else 1."""
    shape = tuple(sizes.get(axis, size) for axis, size in enumerate(array._shape))
    steps = [
        symbolic.from_reg((to_reg(size) - 1).maximum(0).minimum(1)) if axis in sizes else 1
        for axis, size in enumerate(array._shape)
    ]
    source = array._tensor()

    def element() -> Reg:
        at = [structured.loop_index(axis) * step for axis, step in enumerate(steps)]
        return structured.extract(source, at, array.dtype)

    return Tensor._of(structured.tabulate(shape, array.dtype, [], element), shape, array.dtype)


def aligned(array: Array, shape: Shape) -> Operand:
    """`array` as an operand of the loops over `shape`, lined up with the last of them."""
    return along(array, range(len(shape) - array.ndim, len(shape)), shape)


def spread(array: Array, shape: Shape) -> mlir.Value:
    """`array` as a tensor of `shape`."""
    return structured.arranged(aligned(array, shape), shape)
