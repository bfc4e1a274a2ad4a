"""Machine arithmetic on one scalar or vector: no promotion, no checks, one op for each operator.

NumPy's scalar operations are defined with it, and back ends write their inner loops with it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from . import dtypes, mlir
from .dtypes import BOOL, F32, I64, DType
from .mlir import ir
from .trace import emit

# The positions in these lists are the values of MLIR's predicate attributes.
INT_PREDICATES = ["eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"]
FLOAT_PREDICATES = [
    "false", "oeq", "ogt", "oge", "olt", "ole", "one", "ord",
    "ueq", "ugt", "uge", "ult", "ule", "une", "uno", "true",
]  # fmt: skip


def constant(number: Any, type_: mlir.Type) -> mlir.Value:
    """`number` as a scalar of `type_`, or repeated in every lane of a vector type."""
    element = type_.element_type if isinstance(type_, ir.VectorType) else type_
    if isinstance(element, ir.ComplexType):
        parts = [constant(part, element.element_type) for part in (number.real, number.imag)]
        return emit("complex.create", parts, element)
    if isinstance(element, ir.FloatType):
        value = ir.FloatAttr.get(element, float(number))
    else:
        half = 1 << (getattr(element, "width", 64) - 1)
        value = ir.IntegerAttr.get(element, (int(number) + half) % (2 * half) - half)
    if element is not type_:
        value = ir.DenseElementsAttr.get_splat(type_, value)
    return emit("arith.constant", [], type_, value=value)


def _arithmetic(reflected: bool = False, **ops: str) -> Callable[["Reg", Any], "Reg"]:
    """An operator method. Each keyword lists dtype kinds, and names the op for them."""
    table = {kind: op for kinds, op in ops.items() for kind in kinds}

    def method(self: "Reg", other: Any) -> "Reg":
        left, right = (self.like(other), self) if reflected else (self, other)
        return left.apply(table[self.kind], right)

    return method


def _comparison(relation: str) -> Callable[["Reg", Any], "Reg"]:
    def method(self: "Reg", other: Any) -> "Reg":
        if self.kind == "f":
            name = "une" if relation == "ne" else "o" + relation
            op, predicate = "arith.cmpf", FLOAT_PREDICATES.index(name)
        else:
            sign = "" if relation in ("eq", "ne") else "s" if self.kind == "i" else "u"
            op, predicate = "arith.cmpi", INT_PREDICATES.index(sign + relation)
        operands = [self.value, self.like(other).value]
        return Reg(emit(op, operands, self.type_for(BOOL), predicate=predicate), BOOL)

    return method


class Reg:
    """An SSA value with the dtype that says how to read its bits."""

    __slots__ = ("dtype", "value")
    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to our operators

    def __init__(self, value: mlir.Value, dtype: DType | None = None) -> None:
        self.value = value
        self.dtype = dtypes.dtype_of(value.type) if dtype is None else dtype

    @staticmethod
    def of(number: Any, dtype: DType, shape: tuple[int, ...] = ()) -> "Reg":
        element = dtypes.element_type(dtype)
        return Reg(constant(number, ir.VectorType.get(shape, element) if shape else element), dtype)

    @property
    def kind(self) -> str:
        return dtypes.kind(self.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        type_ = self.value.type
        return tuple(type_.shape) if isinstance(type_, ir.VectorType) else ()

    def type_for(self, dtype: DType) -> mlir.Type:
        """The type with this value's shape and `dtype`'s elements."""
        element, shape = dtypes.element_type(dtype), self.shape
        return ir.VectorType.get(shape, element) if shape else element

    def like(self, other: Any) -> "Reg":
        """`other`, made a constant of this value's type if it is a number."""
        if isinstance(other, Reg):
            return other
        return Reg(constant(other, self.value.type), self.dtype)

    def apply(self, op: str, *others: Any, **attributes: Any) -> "Reg":
        """Emits an op whose result has this value's type."""
        operands = [self.value, *(self.like(other).value for other in others)]
        return Reg(emit(op, operands, self.value.type, **attributes), self.dtype)

    def convert(self, op: str, dtype: DType) -> "Reg":
        """Emits an op that changes the element type."""
        return Reg(emit(op, [self.value], self.type_for(dtype)), dtype)

    __add__ = __radd__ = _arithmetic(
        b="arith.ori", iu="arith.addi", f="arith.addf", c="complex.add"
    )
    __mul__ = __rmul__ = _arithmetic(
        b="arith.andi", iu="arith.muli", f="arith.mulf", c="complex.mul"
    )
    __sub__ = _arithmetic(iu="arith.subi", f="arith.subf", c="complex.sub")
    __rsub__ = _arithmetic(True, iu="arith.subi", f="arith.subf", c="complex.sub")
    __truediv__ = _arithmetic(i="arith.divsi", u="arith.divui", f="arith.divf", c="complex.div")
    __rtruediv__ = _arithmetic(True, f="arith.divf", c="complex.div")
    __mod__ = _arithmetic(i="arith.remsi", u="arith.remui", f="arith.remf")
    __and__ = _arithmetic(biu="arith.andi")
    __or__ = _arithmetic(biu="arith.ori")
    __xor__ = _arithmetic(biu="arith.xori")
    __lshift__ = _arithmetic(iu="arith.shli")
    __rshift__ = _arithmetic(i="arith.shrsi", u="arith.shrui")
    maximum = _arithmetic(b="arith.ori", i="arith.maxsi", u="arith.maxui", f="arith.maximumf")
    minimum = _arithmetic(b="arith.andi", i="arith.minsi", u="arith.minui", f="arith.minimumf")
    __lt__, __le__ = _comparison("lt"), _comparison("le")
    __gt__, __ge__ = _comparison("gt"), _comparison("ge")
    eq, ne = _comparison("eq"), _comparison("ne")

    def __bool__(self) -> bool:
        raise TypeError("a register has no value until the program runs")

    def __neg__(self) -> "Reg":
        if self.kind == "c":
            return Reg.complex(-self.real, -self.imag)
        return self.apply("arith.negf") if self.kind == "f" else 0 - self

    def __invert__(self) -> "Reg":
        return self ^ -1

    def __abs__(self) -> "Reg":
        op = {"f": "math.absf", "i": "math.absi"}.get(self.kind)
        return self.apply(op) if op else self

    def select(self, if_true: Any, if_false: Any) -> "Reg":
        """Chooses by this condition. One of the choices may be a number."""
        model = if_true if isinstance(if_true, Reg) else if_false
        operands = [self.value, model.like(if_true).value, model.like(if_false).value]
        return Reg(emit("arith.select", operands, model.value.type), model.dtype)

    def fma(self, factor: Any, addend: Any) -> "Reg":
        return self.apply("math.fma", factor, addend)

    def copysign(self, sign: Any) -> "Reg":
        return self.apply("math.copysign", sign)

    def is_nan(self) -> "Reg":
        return self.ne(self)

    def broadcast(self, shape: tuple[int, ...]) -> "Reg":
        if shape == self.shape:
            return self
        type_ = ir.VectorType.get(shape, dtypes.element_type(self.dtype))
        return Reg(emit("vector.broadcast", [self.value], type_), self.dtype)

    @staticmethod
    def complex(real: "Reg", imag: Any) -> "Reg":
        dtype = np.dtype(f"c{2 * real.dtype.itemsize}")
        parts = [real.value, real.like(imag).value]
        return Reg(emit("complex.create", parts, real.type_for(dtype)), dtype)

    @property
    def real(self) -> "Reg":
        return self.convert("complex.re", dtypes.real_part(self.dtype))

    @property
    def imag(self) -> "Reg":
        return self.convert("complex.im", dtypes.real_part(self.dtype))

    def bitcast(self, dtype: DType) -> "Reg":
        if dtypes.signless(dtype) == dtypes.signless(self.dtype):
            return Reg(self.value, dtype)
        return self.convert("arith.bitcast", dtype)

    def as_index(self) -> mlir.Value:
        """This integer scalar as MLIR's `index`."""
        if isinstance(self.value.type, ir.IndexType):
            return self.value
        return emit("arith.index_cast", [self.cast(I64).value], ir.IndexType.get())

    def cast(self, dtype: DType) -> "Reg":
        """NumPy's `astype`."""
        if isinstance(self.value.type, ir.IndexType):
            return self.convert("arith.index_cast", I64).cast(dtype)
        source, target = self.kind, dtypes.kind(dtype)
        if dtype == self.dtype:
            return self
        if dtypes.widened(self.dtype) != self.dtype:
            return self.convert("arith.extf", F32).cast(dtype)
        if source == "c" and target != "c":
            return self.real.ne(0) | self.imag.ne(0) if target == "b" else self.real.cast(dtype)
        if target == "c":
            part = dtypes.real_part(dtype)
            if source == "c":
                return Reg.complex(self.real.cast(part), self.imag.cast(part))
            return Reg.complex(self.cast(part), 0)
        if target == "b":
            return self.ne(0)
        if source == "f" and target != "f":
            return self._truncate_to_integer(dtype)
        if target == "f":
            if source == "f" and (dtype != dtypes.BF16 or self.dtype == F32):
                wider = dtype.itemsize > self.dtype.itemsize
                return self.convert("arith.extf" if wider else "arith.truncf", dtype)
            if dtypes.widened(dtype) != dtype:
                return self.cast(F32).cast(dtype)
            return self.convert("arith.sitofp" if source == "i" else "arith.uitofp", dtype)
        if source == "b" or dtype.itemsize > self.dtype.itemsize:
            return self.convert("arith.extsi" if source == "i" else "arith.extui", dtype)
        if dtype.itemsize < self.dtype.itemsize:
            return self.convert("arith.trunci", dtype)
        return Reg(self.value, dtype)

    def _truncate_to_integer(self, dtype: DType) -> "Reg":
        # Out of range, MLIR's result is poison. These are the values of NumPy on x86-64.
        if dtype == dtypes.U64:
            large = self >= 2.0**63
            low = large.select(self - 2.0**63, self)._truncate_to_integer(I64)
            return large.select(low ^ (1 << 63), low).cast(dtype)
        via = I64 if dtype in (I64, dtypes.U32) else dtypes.I32
        limit = 2 ** (8 * via.itemsize - 1)
        fits = abs(self) < float(limit)
        return fits.select(self, -float(limit)).convert("arith.fptosi", via).cast(dtype)
