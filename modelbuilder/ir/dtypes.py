"""NumPy dtypes and the MLIR element types that hold them."""

from typing import Any

import ml_dtypes
import numpy as np

from ..errors import UnsupportedError
from . import mlir, trace
from .mlir import ir

DType = np.dtype[Any]
NDArray = np.ndarray[Any, Any]

BOOL, I8, I16, I32, I64 = (np.dtype(code) for code in ("?", "i1", "i2", "i4", "i8"))
U8, U16, U32, U64 = (np.dtype(code) for code in ("u1", "u2", "u4", "u8"))
F16, F32, F64, C64, C128 = (np.dtype(code) for code in ("f2", "f4", "f8", "c8", "c16"))
BF16: DType = np.dtype(ml_dtypes.bfloat16)
ALL = (F32, F64, F16, BF16, I32, I64, I8, I16, U8, U16, U32, U64, BOOL, C64, C128)

# MLIR's integers are signless: read back without more information, they are signed.
_INTEGERS = {1: BOOL, 8: I8, 16: I16, 32: I32, 64: I64}
_FLOATS = {F16: ir.F16Type, BF16: ir.BF16Type, F32: ir.F32Type, F64: ir.F64Type}
_BY_CLASS = {class_: dtype for dtype, class_ in _FLOATS.items()} | {ir.IndexType: I64}
_CANONICAL = {dtype: dtype for dtype in ALL}


def canonical(like: Any) -> DType:
    """The supported dtype that `like` names, in native byte order."""
    dtype = dtype_of(like) if isinstance(like, ir.Type) else np.dtype(like)
    if (found := _CANONICAL.get(dtype if dtype.isnative else dtype.newbyteorder("="))) is None:
        raise UnsupportedError(
            f"the dtype {dtype} is not supported",
            fix="Use bool, an integer, float16, bfloat16, float32, float64 or a complex type.",
        )
    return found


def kind(dtype: DType) -> str:
    """One of "b", "i", "u", "f" and "c". NumPy's own kind for bfloat16 is "V"."""
    return "f" if dtype.kind == "V" else dtype.kind


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def widened(dtype: DType) -> DType:
    """The dtype in which arithmetic on `dtype` is done: 16-bit floats use float32."""
    return F32 if dtype in (F16, BF16) else dtype


def real_part(dtype: DType) -> DType:
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


def float_limits(dtype: DType) -> Any:
    """`np.finfo`, for bfloat16 too."""
    return ml_dtypes.finfo(real_part(dtype))  # type: ignore[no-untyped-call]


def signed(dtype: DType) -> DType:
    """The signed integer of the same width."""
    return np.dtype(f"i{dtype.itemsize}")


def unsigned(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def signless(dtype: DType) -> DType:
    """What `dtype` becomes on a round trip through MLIR."""
    return signed(dtype) if dtype.kind == "u" else dtype


def element_type(dtype: DType) -> mlir.Type:
    try:
        if dtype.kind == "c":
            return ir.ComplexType.get(element_type(real_part(dtype)))
        if dtype.kind in "biu":
            return ir.IntegerType.get_signless(1 if dtype.kind == "b" else 8 * dtype.itemsize)
        return _FLOATS[dtype].get()
    except RuntimeError:  # MLIR has no context. Whatever emits an op comes here first.
        trace.current()
        raise


def dtype_of(type_: mlir.Type) -> DType:
    """The dtype of a scalar type, or of the scalars inside a shaped type."""
    while isinstance(type_, ir.ShapedType):
        type_ = type_.element_type
    dtype = _BY_CLASS.get(type(type_))
    if isinstance(type_, ir.IntegerType) and type_.is_signless:
        dtype = _INTEGERS.get(type_.width)
    elif isinstance(type_, ir.ComplexType):
        dtype = {ir.F32Type: C64, ir.F64Type: C128}.get(type(type_.element_type))
    if dtype is None:
        raise UnsupportedError(f"the type {type_} is not supported")
    return dtype


def short_name(dtype: DType) -> str:
    if dtype in (BOOL, BF16):
        return "bool" if dtype == BOOL else "bf16"
    return f"{dtype.kind}{dtype.itemsize * 8}"


def describe(dtype: DType, shape: tuple[object, ...]) -> str:
    """An array's type as errors show it: f32[64, 784]."""
    return f"{short_name(dtype)}[{', '.join(map(str, shape))}]"
