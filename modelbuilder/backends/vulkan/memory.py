"""Flat memory, and arrays as functions from positions to elements."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...ir import mlir, scf, symbolic
from ...ir.dtypes import BOOL, I32, I64, U32, DType
from ...ir.registers import Reg
from ...ir.symbolic import Index, Shape
from ...ir.trace import create, emit
from . import formats

Position = Sequence[Index]
Lanes = np.ndarray[Any, Any]  # a vector, as an array of scalar registers


class Memory:
    """A memref with one axis: a binding, workgroup memory, or a thread's own variable."""

    def __init__(self, buffer: mlir.Value, dtype: DType) -> None:
        self.buffer, self.dtype = buffer, dtype
        self.loads: list[Index] = []  # every address that a load was emitted for
        self.last_store: Index = 0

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

    def load(self, address: Index) -> Reg:
        self.loads.append(address)
        element = self._read(address)
        return element.ne(0) if self.dtype == BOOL else element

    def store(self, address: Index, element: Reg) -> None:
        self.last_store = address
        self._write(address, element.cast(I32) if self.dtype == BOOL else element)


class Scratch(Memory):
    """One thread's array inside a binding of i32, where the threads' words are interleaved."""

    def __init__(self, words: Memory, dtype: DType, first: Index, stride: Index) -> None:
        super().__init__(words.buffer, dtype)
        self._first, self._stride, self._held = first, stride, formats.in_memory(dtype)
        self.width = self._held.itemsize // 4

    def _word(self, address: Index, part: int) -> Index:
        return self._first + (address * self.width + part) * self._stride

    def _read(self, address: Index) -> Reg:
        low = super()._read(self._word(address, 0))
        if self.width == 1:
            return low.bitcast(self._held)
        high = super()._read(self._word(address, 1))
        return (high.cast(I64) << 32 | low.bitcast(U32).cast(I64)).bitcast(self._held)

    def _write(self, address: Index, element: Reg) -> None:
        for part in range(self.width):
            word = (formats.bits(element) >> 32 * part).cast(I32)
            super()._write(self._word(address, part), word)


@dataclass(frozen=True)
class Array:
    """A memref or a tensor. Lanes of vector elements count as trailing axes.

    A tensor has no `store`, and as a rule no memory either: `load` computes the element on demand.
    """

    sizes: Shape
    dtype: DType
    load: Callable[[Position], Reg]
    store: Callable[[Position, Reg], None] | None = None
    reads: frozenset[Memory] = frozenset()  # the memory whose change would change the elements
    cost: int = 1  # about how many loads an element takes
    memory: Memory | None = None  # set if the array is all of it, in row-major order

    @staticmethod
    def over(memory: Memory, sizes: Shape) -> "Array":
        strides = symbolic.row_major_strides(sizes)
        return Array(
            sizes,
            memory.dtype,
            lambda at: memory.load(symbolic.dot(at, strides)),
            lambda at, element: memory.store(symbolic.dot(at, strides), element),
            frozenset([memory]),
            memory=memory,
        )

    def frozen(self) -> "Array":
        """The tensor of an array that nothing will write again."""
        return replace(self, store=None, reads=frozenset())

    def view(self, sizes: Shape, source: Callable[[Position], Position]) -> "Array":
        """The array whose element at each position is this one's at `source` of it."""
        store = self.store
        return replace(
            self,
            sizes=sizes,
            load=lambda at: self.load(source(at)),
            store=None if store is None else lambda at, element: store(source(at), element),
            memory=None,
        )

    def flat(self) -> "Array":
        """The elements along one axis, in row-major order."""
        count = symbolic.product(self.sizes)
        if self.memory:
            whole = Array.over(self.memory, (count,))
            return replace(whole, store=self.store and whole.store, reads=self.reads)
        sizes = tuple(1 if size == 0 else size for size in self.sizes)
        steps = list(zip(symbolic.row_major_strides(sizes), sizes, strict=True))
        return self.view((count,), lambda at: [at[0] // step % size for step, size in steps])

    def read(self, at: Position = ()) -> Any:
        """A scalar, or a vector if `at` leaves axes over."""
        if len(at) == len(self.sizes):
            return self.load(at)
        return lanes(self.sizes[len(at) :], lambda lane: self.load([*at, *lane]))

    def write(self, at: Position, value: Any) -> None:
        assert self.store is not None
        for lane in np.ndindex(value.shape):
            self.store([*at, *lane], value[lane] if lane else value)


def lanes(shape: Any, element: Callable[[tuple[int, ...]], Reg]) -> Any:
    """A vector of `element` at each lane, or a scalar if `shape` is empty."""
    vector = np.empty(shape, object)
    for lane in np.ndindex(vector.shape):
        vector[lane] = element(lane)
    return vector[()]


@contextmanager
def positions(sizes: Shape) -> Iterator[list[Index]]:
    """Loops over every position of a shape."""
    with ExitStack() as stack:
        yield [0 if size == 1 else stack.enter_context(scf.loop(0, size)) for size in sizes]


def copy(source: Array, target: Array) -> None:
    with positions(target.sizes) as at:
        target.write(at, source.load(at))
