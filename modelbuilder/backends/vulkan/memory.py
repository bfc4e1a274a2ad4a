"""The memory that a thread addresses: bindings, workgroup memory, variables and scratch."""

from ...ir import mlir, symbolic
from ...ir.dtypes import BOOL, I32, DType
from ...ir.registers import Reg
from ...ir.symbolic import Index
from ...ir.trace import create, emit
from ..gpu.functions import bits
from . import formats


class Memory:
    """A memref with one axis: a binding, workgroup memory, or a thread's own variable."""

    def __init__(self, buffer: mlir.Value, dtype: DType) -> None:
        self.buffer, self.dtype = buffer, dtype

    def _address(self, address: Index) -> mlir.Value:
        # A thread carries on after a failed check. Vulkan confines it only within bindings.
        if (size := self.buffer.type.shape[0]) == mlir.DYNAMIC:
            return symbolic.to_value(address)
        return symbolic.to_reg(address).apply("arith.minui", size - 1).value

    def _read(self, address: Index) -> Reg:
        operands = [self.buffer, self._address(address)]
        return Reg(emit("memref.load", operands, self.buffer.type.element_type))

    def _write(self, address: Index, element: Reg) -> None:
        create("memref.store", [element.value, self.buffer, self._address(address)])

    def load(self, address: Index = 0) -> Reg:
        element = self._read(address)
        return element.ne(0) if self.dtype == BOOL else element

    def store(self, address: Index, element: Reg) -> None:
        self._write(address, element.cast(I32) if self.dtype == BOOL else element)

    def atomic(self, kind: int, address: Index, x: Reg) -> Reg:
        """Updates an element in one step, and gives its old value."""
        operands = [x.value, self.buffer, self._address(address)]
        return Reg(emit("memref.atomic_rmw", operands, x.value.type, kind=kind))


class Scratch(Memory):
    """One thread's array inside a binding of i32, where the threads' words are interleaved."""

    def __init__(self, words: Memory, dtype: DType, first: Index, stride: Index) -> None:
        super().__init__(words.buffer, dtype)
        self._first, self._stride, self._held = first, stride, formats.in_memory(dtype)
        self.width = self._held.itemsize // 4

    def _word(self, address: Index, part: int) -> Index:
        return self._first + (address * self.width + part) * self._stride

    def _read(self, address: Index) -> Reg:
        read = super()._read
        words = (read(self._word(address, part)) for part in range(self.width))
        return formats.from_words(words, self._held)

    def _write(self, address: Index, element: Reg) -> None:
        for part in range(self.width):
            word = (bits(element) >> 32 * part).cast(I32)
            super()._write(self._word(address, part), word)
