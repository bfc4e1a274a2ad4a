"""Pointers, and the loads, stores and C calls that native code is written with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...ir import dtypes, mlir, scf, structured, symbolic
from ...ir.dtypes import BOOL, I8, I16, I32, I64, DType
from ...ir.mlir import ir
from ...ir.registers import Reg
from ...ir.symbolic import Index
from ...ir.trace import create, emit
from . import unit
from .unit import pointer_type, to_i64

ALIGNMENT = 64
_DYNAMIC_INDEX = -(2**31)  # how getelementptr marks an index that is an operand
_SEQUENTIAL = 7  # LLVM's strongest atomic ordering
_ATOMIC_OPS = {"exchange": 0, "add": 1}
SHUFFLED_STRIDES = 4  # up to this stride, loading everything in between beats a gather


class Pair(NamedTuple):
    """A complex scalar or vector."""

    real: Reg
    imag: Reg


Number = Reg | Pair


def parts(x: Number) -> list[Reg]:
    return list(x) if isinstance(x, Pair) else [x]


def joined(regs: Sequence[Reg]) -> Number:
    return Pair(*regs) if len(regs) == 2 else regs[0]


def each(function: Callable[..., Reg], *numbers: Number) -> Number:
    """Applies `function` to real numbers, or to both parts of complex ones."""
    return joined(list(map(function, *map(parts, numbers))))


def held_as(dtype: DType) -> DType:
    """The dtype of the registers that hold `dtype`. LLVM's own bfloat needs library calls."""
    return I16 if dtype == dtypes.BF16 else dtypes.signless(dtypes.real_part(dtype))


def number(value: Any, dtype: DType) -> Number:
    bits = np.asarray(value, dtype).reshape(1).view(held_as(dtype))
    return joined([Reg.of(part, bits.dtype) for part in bits])


def iota(lanes: int, dtype: DType = I64) -> Reg:
    type_ = ir.VectorType.get([lanes], dtypes.element_type(dtype))
    return Reg(structured.dense(np.arange(lanes, dtype=dtype), type_), dtype)


class _Prefix(Reg):
    """A mask of the first `count` lanes."""

    count: Reg


def first_lanes(count: Index | Reg, lanes: int) -> Reg:
    """A mask of the first `count` lanes. `count` must fit in 32 bits."""
    count = to_i64(count)
    mask = _Prefix((iota(lanes, I32) < count.cast(I32).broadcast((lanes,))).value, BOOL)
    mask.count = count
    return mask


def any_lane(mask: Reg) -> Reg:
    if not mask.shape:
        return mask
    return Reg(emit("llvm.intr.vector.reduce.or", [mask.value], dtypes.element_type(BOOL)), BOOL)


def shuffle(a: Reg, b: Reg, lanes: Sequence[int]) -> Reg:
    """Picks lanes from `a` followed by `b`."""
    type_ = ir.VectorType.get([len(lanes)], a.value.type.element_type)
    mask = ir.DenseI32ArrayAttr.get(list(lanes))
    return Reg(emit("llvm.shufflevector", [a.value, b.value], type_, mask=mask), a.dtype)


def lane(vector: Reg, position: int) -> Reg:
    operands = [vector.value, to_i64(position).value]
    return Reg(emit("llvm.extractelement", operands, vector.value.type.element_type), vector.dtype)


def from_lanes(scalars: Sequence[Reg]) -> Reg:
    vector = scalars[0].broadcast((len(scalars),)).value
    for position, scalar in enumerate(scalars[1:], 1):
        operands = [vector, scalar.value, to_i64(position).value]
        vector = emit("llvm.insertelement", operands, vector.type)
    return Reg(vector, scalars[0].dtype)


def interleaved(*columns: Reg) -> Reg:
    """The first lane of each vector, then the second of each, and so on."""
    (height,), count = columns[0].shape, len(columns)
    pieces = [*columns, *columns[: -count % (1 << (count - 1).bit_length())]]
    while len(pieces) > 2:
        pairs = zip(pieces[::2], pieces[1::2], strict=True)
        pieces = [shuffle(a, b, range(2 * a.shape[0])) for a, b in pairs]
    order = [k * height + i for i in range(height) for k in range(count)]
    return shuffle(pieces[0], pieces[-1], order)


def alternate(vector: Reg) -> Pair:
    """The even lanes, and the odd ones."""
    return Pair(*(shuffle(vector, vector, range(first, vector.shape[0], 2)) for first in (0, 1)))


def transposed(rows: Sequence[Reg]) -> list[Reg]:
    """Transposes a square of vectors, by swapping ever larger blocks."""
    vectors, count, span = list(rows), len(rows), 1
    while span < count:
        low = [j + count - span if j & span else j for j in range(count)]
        high = [j + count if j & span else j + span for j in range(count)]
        for i in range(count):
            if not i & span:
                a, b = vectors[i], vectors[i + span]
                vectors[i], vectors[i + span] = shuffle(a, b, low), shuffle(a, b, high)
        span *= 2
    return vectors


@dataclass(frozen=True)
class Pointer:
    """The address of elements of `dtype`. Offsets and strides count elements."""

    value: mlir.Value
    dtype: DType = I64

    @staticmethod
    def null() -> "Pointer":
        return Pointer(emit("llvm.mlir.zero", [], pointer_type()))

    @staticmethod
    def to(symbol: str, dtype: DType = I64) -> "Pointer":
        name = ir.FlatSymbolRefAttr.get(symbol)
        return Pointer(emit("llvm.mlir.addressof", [], pointer_type(), global_name=name), dtype)

    @staticmethod
    def imported(symbol: str) -> "Pointer":
        """Words that are defined outside the unit."""
        if symbol not in unit.current().names:
            unit.declare(symbol, None, [])
        return Pointer.to(symbol)

    @staticmethod
    def at(address: Reg, dtype: DType = I64) -> "Pointer":
        return Pointer(emit("llvm.inttoptr", [address.value], pointer_type()), dtype)

    @property
    def address(self) -> Reg:
        return Reg(emit("llvm.ptrtoint", [self.value], dtypes.element_type(I64)), I64)

    def of(self, dtype: DType) -> "Pointer":
        return Pointer(self.value, dtype)

    @property
    def _stored(self) -> DType:
        return I8 if self.dtype == BOOL else held_as(self.dtype)

    def __add__(self, offset: Index | Reg) -> "Pointer":
        """Moves by `offset` elements. A vector of offsets gives a vector of addresses."""
        if not isinstance(offset, Reg) and offset == 0:
            return self
        count = to_i64(offset)
        element = ir.Type.parse(f"!llvm.array<{self.dtype.itemsize} x i8>")
        type_ = ir.VectorType.get(count.shape, pointer_type()) if count.shape else self.value.type
        indices = ir.DenseI32ArrayAttr.get([_DYNAMIC_INDEX])
        value = emit(
            "llvm.getelementptr",
            [self.value, count.value],
            type_,
            elem_type=element,
            rawConstantIndices=indices,
        )
        return Pointer(value, self.dtype)

    def __getitem__(self, offset: Index | Reg) -> Any:
        return (self + offset).load()

    def __setitem__(self, offset: Index | Reg, value: Any) -> None:
        if isinstance(value, Pointer):
            create("llvm.store", [value.value, (self + offset).value])
            return
        if not isinstance(value, Reg | Pair):
            value = (
                to_i64(value).cast(self.dtype)
                if isinstance(value, symbolic.Poly)
                else number(value, self.dtype)
            )
        (self + offset).store(value)

    def follow(self, offset: Index | Reg = 0, dtype: DType = I64) -> "Pointer":
        """The pointer that is stored here."""
        return Pointer(emit("llvm.load", [(self + offset).value], pointer_type()), dtype)

    def _halves(self) -> list["Pointer"]:
        real = self.of(dtypes.real_part(self.dtype))
        return [real, real + 1]

    def _type(self, lanes: int) -> mlir.Type:
        element = dtypes.element_type(self._stored)
        return ir.VectorType.get([lanes], element) if lanes else element

    def _spread(self, stride: Index, lanes: int) -> "Pointer":
        return self + iota(lanes) * to_i64(stride).broadcast((lanes,))

    def _copied_bytes(self, mask: Reg | None) -> list[Reg]:
        """The size of an access under `mask`, if LLVM would branch for each of its many lanes."""
        if not isinstance(mask, _Prefix) or isinstance(self.value.type, ir.VectorType):
            return []
        size, (lanes,) = self.dtype.itemsize, mask.shape
        if size >= 4 or lanes < 16 or unit.current().target.has("avx512bw"):
            return []
        return [mask.count.maximum(0).minimum(lanes) * size]

    def load(self, lanes: int = 0, stride: Index = 1, mask: Reg | None = None) -> Any:
        """A scalar, or `lanes` elements `stride` apart. Lanes outside `mask` are not touched."""
        is_gather = isinstance(self.value.type, ir.VectorType)
        if self.dtype.kind == "c":
            if not lanes or stride != 1 or is_gather:
                return Pair(*(half.load(lanes, 2 * stride, mask) for half in self._halves()))
            twice = None if mask is None else interleaved(mask, mask)
            return alternate(self._halves()[0].load(2 * lanes, mask=twice))
        if lanes and stride != 1 and not is_gather:
            if not isinstance(stride, int) and symbolic.relu(stride - 1) == 0:  # it may broadcast
                return scf.choose(
                    to_i64(stride).eq(1),
                    lambda: [self.load(lanes, mask=mask)],
                    lambda: [self._spread(stride, lanes).load(lanes, mask=mask)],
                    [Reg.of(0, self.dtype, (lanes,))],
                )[0]
            if mask is not None or not isinstance(stride, int) or abs(stride) > SHUFFLED_STRIDES:
                return self._spread(stride, lanes).load(lanes, mask=mask)
            first = min(stride * (lanes - 1), 0)
            span = (self + first).load(abs(stride) * (lanes - 1) + 1)
            return shuffle(span, span, [i * stride - first for i in range(lanes)])
        if size := self._copied_bytes(mask):
            (room := stack(self.dtype, lanes)).store(Reg.of(0, self._stored, (lanes,)))
            call("memcpy", [room, self, *size], Pointer)
            return room.load(lanes)
        type_, aligned = self._type(lanes), {"alignment": self._stored.itemsize}
        if mask is None and not is_gather:
            value = emit("llvm.load", [self.value], type_, **aligned)
        else:
            mask = Reg.of(True, BOOL, (lanes,)) if mask is None else mask
            operands = [self.value, mask.value, Reg.of(0, self._stored, (lanes,)).value]
            value = emit(
                f"llvm.intr.masked.{'gather' if is_gather else 'load'}", operands, type_, **aligned
            )
        return Reg(value, self._stored).ne(0) if self.dtype == BOOL else Reg(value, self._stored)

    def store(
        self, value: Number, stride: Index = 1, mask: Reg | None = None, *, whole: bool = False
    ) -> None:
        """`whole` keeps the store as it is. LLVM might mask it, which is slow on AMD."""
        lanes = sum(parts(value)[0].shape)
        if lanes and stride == -1 and mask is None:
            backwards = each(lambda x: shuffle(x, x, range(lanes - 1, -1, -1)), value)
            return (self + (1 - lanes)).store(backwards, whole=whole)
        if isinstance(value, Pair):
            if lanes and stride == 1:
                twice = None if mask is None else interleaved(mask, mask)
                self._halves()[0].store(interleaved(*value), mask=twice, whole=whole)
            else:
                for half, part in zip(self._halves(), value, strict=True):
                    half.store(part, 2 * stride, mask)
            return
        bits = (value.cast(I8) if self.dtype == BOOL else value).value
        aligned = {"alignment": self._stored.itemsize}
        is_scatter = isinstance(self.value.type, ir.VectorType)
        if is_scatter or (lanes and stride != 1):
            mask = Reg.of(True, BOOL, (lanes,)) if mask is None else mask
            places = self if is_scatter else self._spread(stride, lanes)
            create("llvm.intr.masked.scatter", [bits, places.value, mask.value], **aligned)
        elif size := self._copied_bytes(mask):
            (room := stack(self.dtype, lanes)).store(value)
            call("memcpy", [self, room, *size], Pointer)
        elif mask is not None:
            create("llvm.intr.masked.store", [bits, self.value, mask.value], **aligned)
        else:
            volatile = ir.UnitAttr.get() if whole else None
            create("llvm.store", [bits, self.value], volatile_=volatile, **aligned)

    def opaque(self) -> "Pointer":
        """The same address, but LLVM no longer knows how it was computed."""
        value = emit(
            "llvm.inline_asm", [self.value], pointer_type(), asm_string="", constraints="=r,0"
        )
        return Pointer(value, self.dtype)

    def prefetch(self) -> None:
        """Asks for the cache line here. The address need not be valid."""
        i32 = dtypes.element_type(I32)
        read, nearest, data = (ir.IntegerAttr.get(i32, n) for n in (0, 3, 1))
        create("llvm.intr.prefetch", [self.value], rw=read, hint=nearest, cache=data)

    def atomic_load(self) -> Reg:
        return Reg(
            emit("llvm.load", [self.value], self._type(0), alignment=8, ordering=_SEQUENTIAL)
        )

    def atomic(self, operation: str, operand: Index | Reg) -> Reg:
        """Does an "add" or an "exchange" in one step, and returns the old value."""
        operands, code = [self.value, to_i64(operand).value], _ATOMIC_OPS[operation]
        return Reg(
            emit("llvm.atomicrmw", operands, self._type(0), bin_op=code, ordering=_SEQUENTIAL)
        )


def intrinsic(name: str, *operands: Reg) -> Any:
    """Calls one of LLVM's intrinsics. If it has operands, its result is like the first."""
    values, bundles = [x.value for x in operands], ir.DenseI32ArrayAttr.get([])
    types = [value.type for value in values[:1]]
    op = create("llvm.call_intrinsic", [values, []], types, intrin=name, op_bundle_sizes=bundles)
    return Reg(op.result) if operands else None


def compiler_barrier() -> None:
    """Stops LLVM from moving loads and stores past this point. It takes no instruction."""
    effects = ir.UnitAttr.get()
    create("llvm.inline_asm", asm_string="", constraints="~{memory}", has_side_effects=effects)


def stack(dtype: DType, count: int | Reg = 1) -> Pointer:
    """Uninitialised memory that lasts until the function returns."""
    frame = unit.frame()
    is_static = isinstance(count, int)
    with (
        ir.InsertionPoint.at_block_begin(mlir.body(frame.op))
        if is_static
        else ir.InsertionPoint.current
    ):
        size = count * dtype.itemsize
        alignment = ALIGNMENT if isinstance(size, int) and size >= ALIGNMENT else 16
        operands, byte = [to_i64(size).value], dtypes.element_type(I8)
        value = emit("llvm.alloca", operands, pointer_type(), elem_type=byte, alignment=alignment)
    frame.stack_bytes += size if isinstance(size, int) else 0
    unit.current().bases.add(value)
    return Pointer(value, dtype)


def variable(initial: Any, dtype: DType = I64) -> Pointer:
    """A mutable scalar, read and written as `[0]`. LLVM keeps it in a register."""
    slot = stack(dtype)
    slot[0] = initial
    return slot


def words(values: Sequence[Any]) -> Pointer:
    """A table on the stack, of integers and pointers."""
    table = stack(I64, len(values) + 1)
    for slot, value in enumerate(values):
        table[slot] = value
    return table


def call(callee: str | Pointer, arguments: Sequence[Any] = (), result: Any = None) -> Any:
    """Calls a C function. Indices are passed as i64. `result` is a dtype, Pointer or None."""
    target = callee if isinstance(callee, str) else callee.value
    value = unit.call_values(target, list(map(unit.value_of, arguments)), unit.native_type(result))
    return None if result is None else Pointer(value) if result is Pointer else Reg(value, result)
