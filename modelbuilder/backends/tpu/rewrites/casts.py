"""Moves conversions past reshapes and transpositions, so that those move the narrower type.

A reshape parts two kernels. A widening just before it, or a rounding just after it, would be a
kernel of its own, and on the other side it joins the one that does the arithmetic.
"""

from ....ir import dtypes, mlir, nests, structured
from ....ir.mlir import ir
from ....ir.structured import Operand
from ..kernels.terms import RESHAPES, WIDENINGS, body_of, shape_of


def arrange(function: mlir.Operation) -> None:
    for op in [x for x in mlir.walk(function) if _is_move(x)]:
        if _cast_of(source := mlir.producer(op.operands[0])) in WIDENINGS:
            assert source is not None
            with ir.InsertionPoint(op), op.location:
                _replace(op, _converted(source, _moved(op, source.operands[0])))
    for op in [x for x in mlir.walk(function) if _cast_of(x)]:
        _hoist(op)


def _hoist(op: mlir.Operation) -> None:
    source = mlir.producer(op.operands[0]) if _cast_of(op) == "arith.truncf" else None
    if source is not None and _is_move(source) and len(list(source.result.uses)) == 1:
        with ir.InsertionPoint(op), op.location:
            rounded = _converted(op, source.operands[0])
            _replace(op, _moved(source, rounded))
        source.erase()
        _hoist(rounded.owner.operation)


def _replace(op: mlir.Operation, new: mlir.Value) -> None:
    op.result.replace_all_uses_with(new)
    op.erase()


def _is_unary(op: mlir.Operation) -> bool:
    """Whether `op` makes one static tensor that has elements from another."""
    if len(op.results) != 1:
        return False
    values = op.operands[0], op.result
    is_tensor = all(isinstance(x.type, ir.RankedTensorType) for x in values)
    return is_tensor and all(size > 0 for x in values for size in shape_of(x))


def _is_move(op: mlir.Operation) -> bool:
    if op.name != "linalg.generic":
        return op.name in RESHAPES and _is_unary(op)
    if (
        len(op.operands) != 2
        or not _is_unary(op)
        or (nest := nests.Structured(op)).yielded != [nest.block.arguments[0]]
    ):
        return False
    sizes = (sorted(n for n in shape_of(x) if n > 1) for x in op.operands)
    is_plain = all(
        d is not None or n == 1 for d, n in zip(nest.dims[0], shape_of(op.operands[0]), strict=True)
    )
    return is_plain and nest.dims[1] == tuple(range(nest.rank)) and next(sizes) == next(sizes)


def _cast_of(op: mlir.Operation | None) -> str | None:
    """The one op that `op` applies to each element of a tensor, where it lies."""
    if op is None or len(body := body_of(op)) != 1 or len(op.operands) != 2 or not _is_unary(op):
        return None
    nest, shape = nests.Structured(op), shape_of(op.result)
    is_alone = [*body[0].operands] == [nest.block.arguments[0]] and nest.yielded == [body[0].result]
    is_in_place = (
        not nest.reduced
        and shape == shape_of(op.operands[0])
        and all(
            n == 1 or (a is not None and a == b) for n, a, b in zip(shape, *nest.dims, strict=True)
        )
    )
    return str(body[0].name) if is_alone and is_in_place else None


def _moved(move: mlir.Operation, x: mlir.Value) -> mlir.Value:
    shape, dtype = shape_of(move.result), dtypes.dtype_of(x.type)
    if move.name in RESHAPES:
        return structured.reshape(x, shape, dtype)
    operand = Operand(x, nests.Structured(move).dims[0], dtype)
    return structured.tabulate(shape, dtype, [operand], lambda element: element)


def _converted(cast: mlir.Operation, x: mlir.Value) -> mlir.Value:
    shape, name, dtype = shape_of(x), body_of(cast)[0].name, dtypes.dtype_of(cast.result.type)
    operand = Operand(x, tuple(range(len(shape))), dtypes.dtype_of(x.type))
    return structured.tabulate(shape, dtype, [operand], lambda e: e.convert(name, dtype))
