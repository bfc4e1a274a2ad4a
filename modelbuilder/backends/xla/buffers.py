"""Rules for memrefs. XLA has only values, so a write replaces what an allocation holds."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...ir import mlir, nests, symbolic
from . import arrays
from .replay import Replay, rule, static


@dataclass(frozen=True)
class Buffer:
    """A memref: the way to read its part of an allocation, and to put a new part there."""

    allocation: object  # a key of the replay's memory
    shape: tuple[int, ...]
    read: Callable[[], Any]
    write: Callable[[Any], None]

    @staticmethod
    def holding(replay: Replay, array: Any) -> "Buffer":
        key = object()
        replay.memory[key] = array

        def write(new: Any) -> None:
            replay.memory[key] = new

        return Buffer(key, array.shape, lambda: replay.memory[key], write)

    def view(
        self, shape: tuple[int, ...], read: Callable[[Any], Any], write: Callable[[Any, Any], Any]
    ) -> "Buffer":
        """A view, given how to take it out of this buffer's contents and to put it back."""
        return Buffer(
            self.allocation,
            shape,
            lambda: read(self.read()),
            lambda part: self.write(write(self.read(), part)),
        )


def contents(operand: Any) -> Any:
    return operand.read() if isinstance(operand, Buffer) else operand


def updated(operand: Any, new: Any) -> list[Any]:
    """The results of an op that writes a tensor, which it returns, or a memref."""
    if not isinstance(operand, Buffer):
        return [new]
    operand.write(new)
    return []


@rule("memref.alloc", "memref.alloca")
def _allocate(replay: Replay, op: mlir.Operation, *sizes: Any) -> list[Any]:
    return [Buffer.holding(replay, *arrays.allocate(replay, op, *sizes))]


@rule("bufferization.to_buffer")
def _to_buffer(replay: Replay, op: mlir.Operation, array: Any) -> list[Any]:
    return [Buffer.holding(replay, array)]


@rule("bufferization.to_tensor")
def _to_tensor(replay: Replay, op: mlir.Operation, buffer: Buffer) -> list[Any]:
    return [buffer.read()]


@rule("bufferization.materialize_in_destination", "memref.copy")
def _overwrite(replay: Replay, op: mlir.Operation, source: Any, target: Any) -> list[Any]:
    return updated(target, contents(source))


@rule("memref.load")
def _load(replay: Replay, op: mlir.Operation, buffer: Buffer, *indices: Any) -> list[Any]:
    return [arrays.element(buffer.read(), indices)]


@rule("memref.store")
def _store(replay: Replay, op: mlir.Operation, value: Any, buffer: Buffer, *at: Any) -> list[Any]:
    return updated(buffer, arrays.with_element(buffer.read(), at, value) if at else value)


@rule("mb.scatter")
def _scatter(
    replay: Replay, op: mlir.Operation, target: Any, positions: Any, updates: Any
) -> list[Any]:
    return updated(target, arrays.scattered(op, contents(target), positions, updates))


@rule("memref.subview")
def _subview(replay: Replay, op: mlir.Operation, buffer: Buffer, *dynamic: Any) -> list[Any]:
    box = arrays.Box(op, buffer.shape, dynamic, op.result.type)
    return [buffer.view(box.shape, box.read, box.write)]


@rule("memref.expand_shape", "memref.collapse_shape")
def _regroup(replay: Replay, op: mlir.Operation, buffer: Buffer, *sizes: Any) -> list[Any]:
    shape = arrays.regrouped(op, buffer.shape, sizes)
    return [buffer.view(shape, lambda x: x.reshape(shape), lambda x, part: part.reshape(x.shape))]


@rule("memref.reinterpret_cast")
def _reinterpret(replay: Replay, op: mlir.Operation, buffer: Buffer, *dynamic: Any) -> list[Any]:
    (offset,), sizes, strides = nests.box_of(op, dynamic)
    shape, strides = static(op, sizes), static(op, strides)
    is_run = strides == symbolic.row_major_strides(shape)

    def positions() -> list[Any]:
        grid = zip(jnp.indices(shape, np.int64, sparse=True), strides, strict=True)
        return [offset + sum(index * stride for index, stride in grid)]

    def read(whole: Any) -> Any:
        if is_run:
            return arrays.window(whole.ravel(), [offset], [math.prod(shape)], [1]).reshape(shape)
        return arrays.element(whole.ravel(), positions())

    def write(whole: Any, part: Any) -> Any:
        if is_run:
            flat = arrays.with_window(whole.ravel(), [offset], part.ravel(), [1])
        else:
            flat = arrays.with_element(whole.ravel(), positions(), part)
        return flat.reshape(whole.shape)

    return [buffer.view(shape, read, write)]
