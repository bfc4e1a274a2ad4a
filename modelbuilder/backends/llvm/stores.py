"""Splits vector stores of odd lengths, on which LLVM's code generator for Arm can abort."""

from ...ir import mlir
from ...ir.mlir import ir
from ...ir.registers import Reg
from ...ir.trace import create
from .pointers import Pointer, shuffle


def split_odd(module: mlir.Module) -> None:
    """Leaves only stores of a power of two of lanes, which is all that the processor has."""
    for op in mlir.walk(module.operation):
        if op.name == "llvm.store" and isinstance(op.operands[0].type, ir.VectorType):
            (lanes,) = op.operands[0].type.shape
            if lanes & (lanes - 1):
                with ir.InsertionPoint(op), op.location:
                    _store_in_pieces(Reg(op.operands[0]), op.operands[1], lanes)
                op.erase()


def _store_in_pieces(vector: Reg, address: mlir.Value, lanes: int) -> None:
    start, place = 0, Pointer(address, vector.dtype)
    while start < lanes:
        count = 1 << (lanes - start).bit_length() - 1
        piece = shuffle(vector, vector, range(start, start + count))
        create("llvm.store", [piece.value, (place + start).value], alignment=vector.dtype.itemsize)
        start += count
