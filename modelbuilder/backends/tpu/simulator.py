"""Runs a Mosaic module in the interpreter, with its grid and its windows.

It reads nothing but the module. Memory that nothing has written holds NaN, as does the part of a
window that lies past its array, and an access out of bounds raises: the compiler checks neither.
A DMA moves its data only when it is waited for, and to touch what it will change raises too.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import BackendError, BoundsError
from ...ir import dtypes, mlir
from ...ir.dtypes import DType, NDArray
from ...ir.signature import defined_functions
from ..interpreter import tpu as meaning
from ..interpreter.machine import RULES, CustomRule, Machine, require_inside
from .kernels.kernel import Kernel, Shapes, parts_of
from .registers import blocks

_NAN_BITS = 0x7FC00000  # what an integer holds in place of NaN


def _poisoned(shape: Sequence[int], dtype: DType) -> NDArray:
    return np.full(shape, np.nan if dtypes.kind(dtype) == "f" else _NAN_BITS, dtype)


def _matmul(op: mlir.Operation, a: NDArray, b: NDArray, start: NDArray) -> list[NDArray]:
    if "precision" not in op.attributes:  # unless told otherwise, the matrix unit rounds
        a, b = a.astype(dtypes.BF16), b.astype(dtypes.BF16)
    return [meaning.matmul(op, a, b, start)]


def _assume_multiple(op: mlir.Operation, position: Any) -> list[Any]:
    if position % (multiple := mlir.attribute(op, "multiple")):
        raise BackendError(f"{position} is not a multiple of {multiple}", where=mlir.where(op))
    return [position]


class _Window:
    """One block of an array, in VMEM. It is copied only when the grid moves to another block."""

    def __init__(
        self, array: NDArray, ref: mlir.Value, is_output: bool, main: mlir.Operation
    ) -> None:
        self._array, self._is_output, self._where = array, is_output, mlir.where(main)
        self._shape, dtype = tuple(ref.type.shape), dtypes.dtype_of(ref.type)
        self._at: list[int] | None = None
        self._visited: set[tuple[int, ...]] = set()
        fits = self._shape == array.shape or "window_params" in main.attributes
        if dtype != array.dtype or len(self._shape) != array.ndim or not fits:
            raise BackendError(
                f"{ref.type} cannot be a window onto {dtypes.describe(array.dtype, array.shape)}",
                where=self._where,
            )

    def move(self, at: list[int]) -> NDArray:
        if at != self._at:
            self.flush()
            starts = [block * size for block, size in zip(at, self._shape, strict=True)]
            if not all(0 <= start < n for start, n in zip(starts, self._array.shape, strict=True)):
                message = f"block {at} of {self._shape} is out of bounds for {self._array.shape}"
                raise BoundsError(message, where=self._where)
            self._part = self._array[
                tuple(slice(i, i + n) for i, n in zip(starts, self._shape, strict=True))
            ]
            if self._is_output and tuple(at) in self._visited:
                raise BackendError(
                    f"the grid returns to the block {at} of an output", where=self._where
                )
            self._visited.add(tuple(at))
            self._at, self._block = at, _poisoned(self._shape, self._array.dtype)
            if not self._is_output:
                self._block[tuple(map(slice, self._part.shape))] = self._part
        return self._block

    def flush(self) -> None:
        if self._is_output and self._at is not None:
            self._part[...] = self._block[tuple(map(slice, self._part.shape))]


def _slice(op: mlir.Operation, array: NDArray, *starts: Any) -> list[NDArray]:
    shape = op.result.type.shape
    ends = [start + size - 1 for start, size in zip(starts, shape, strict=True)]
    require_inside(op, array.shape, starts, ends)
    units = blocks.tile_height(array.dtype, array.shape[-2]), blocks.LANES
    if any(x % unit for box in (starts, shape) for x, unit in zip(box[-2:], units, strict=True)):
        raise BackendError("a DMA must move whole tiles", where=mlir.where(op))
    return [array[tuple(slice(start, end + 1) for start, end in zip(starts, ends, strict=True))]]


class _Copies:
    """The DMAs that have started, and have not been waited for."""

    def __init__(self) -> None:
        self.pending: list[tuple[NDArray, NDArray, NDArray, mlir.Operation]] = []

    def start(self, op: mlir.Operation, source: NDArray, target: NDArray, done: NDArray) -> Any:
        self.touch(op, source, is_write=False)
        self.touch(op, target, is_write=True)
        self.pending.append((source, target, done, op))
        return []

    def wait(self, op: mlir.Operation, done: NDArray, _: NDArray, expected: NDArray) -> Any:
        for number, (source, target, semaphore, _start) in enumerate(self.pending):
            if semaphore is done and target.nbytes == expected.nbytes:
                target[...] = source
                del self.pending[number]
                return []
        raise BackendError("this waits for a DMA that has not started", where=mlir.where(op))

    def touch(self, op: mlir.Operation, array: NDArray, is_write: bool) -> None:
        for source, target, _, _ in self.pending:
            if np.shares_memory(array, target) or (is_write and np.shares_memory(array, source)):
                raise BackendError("this does not wait for a DMA", where=mlir.where(op))

    def guarded(self, name: str, ref: int) -> CustomRule:
        """The rule for a load, or a store whose ref is operand 1, which first looks for a DMA."""

        def rule(op: mlir.Operation, *operands: Any) -> Any:
            if '"any"' in str(op.operands[ref].type.memory_space):
                raise BackendError("only DMA can reach main memory", where=mlir.where(op))
            self.touch(op, operands[ref], is_write=bool(ref))
            return RULES[name](None, op, *operands)

        return rule


def simulate(
    module: mlir.Module,
    inputs: Sequence[NDArray],
    outputs: Shapes,
    aliases: Sequence[tuple[int, int]] = (),
) -> list[NDArray]:
    """The outputs, of these shapes and dtypes, of one launch. Some take the memory of inputs."""
    functions, copies = defined_functions(module), _Copies()
    rules: dict[str, CustomRule] = {
        "tpu.matmul": _matmul, "tpu.assume_multiple": _assume_multiple, "tpu.memref_slice": _slice,
        "tpu.enqueue_dma": copies.start, "tpu.wait_dma2": copies.wait,
        "vector.load": copies.guarded("vector.load", 0),
        "vector.store": copies.guarded("vector.store", 1),
    }  # fmt: skip
    main, machine = functions["main"], Machine(rules, {})
    inputs, results = list(inputs), [_poisoned(*x) for x in outputs]
    if len(dict(aliases)) < len(aliases):
        raise BackendError("two outputs take the memory of one input", where=mlir.where(main))
    for source, target in aliases:
        inputs[source] = results[target] = inputs[source].copy()
    grid = mlir.attribute(main, "iteration_bounds", [])
    count = mlir.attribute(main, "scalar_prefetch", 0)
    scalars, inputs = inputs[:count], inputs[count:]
    refs, arrays = list(mlir.body(main).arguments)[len(grid) + count :], [*inputs, *results]
    windows = {
        i: _Window(x, refs[i], i >= len(inputs), main)
        for i, x in enumerate(arrays)
        if refs[i].type.memory_space is None
    }
    scratch = [_poisoned(ref.type.shape, dtypes.dtype_of(ref.type)) for ref in refs[len(arrays) :]]
    maps = mlir.attribute(main, "window_params")
    with np.errstate(all="ignore"), module.context:
        for point in itertools.product(*map(range, grid)):
            given, held = [*map(np.int32, point), *scalars], list(arrays)
            for i, window in windows.items():
                at = machine.call(functions[maps[i]["transform_indices"]], given) if maps else None
                held[i] = window.move(list(map(int, at or [0] * arrays[i].ndim)))
            machine.call(main, [*given, *held, *scratch])
    for *_, op in copies.pending:
        raise BackendError("nothing waits for this DMA", where=mlir.where(op))
    for window in windows.values():
        window.flush()
    return results


def launch(kernel: Kernel, inputs: Sequence[NDArray]) -> list[NDArray]:
    return simulate(kernel.module, inputs, parts_of(kernel.outputs), kernel.aliases)
