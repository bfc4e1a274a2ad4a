"""What a program does between its kernels: it moves arrays, and it loops and branches.

XLA does those on a TPU, and NumPy in the simulator. All the arithmetic is in kernels.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .kernels.kernel import STATUS, HbmArray, Kernel, grouped
from .registers.blocks import stored_shape

Memory = dict[Hashable, list[Any]]  # the parts of each array
Launch = Callable[[Kernel, list[Any]], Sequence[Any]]


class Fill(NamedTuple):
    target: HbmArray
    element: np.ndarray[Any, Any]


class Box(NamedTuple):
    starts: Sequence[int | HbmArray]
    sizes: Sequence[int]


class Move(NamedTuple):
    """Gives an array, or a box of it, another name and perhaps another shape.

    With `into`, the target is that array with the source in place of the box. `order` transposes
    the axes whose sizes are not 1.
    """

    source: HbmArray
    target: HbmArray
    box: Box | None = None
    into: HbmArray | None = None
    order: Sequence[int] = ()

    @property
    def inputs(self) -> list[HbmArray]:
        given = self.source, self.into, *(self.box.starts if self.box else ())
        return [x for x in given if isinstance(x, HbmArray)]


class Control(NamedTuple):
    """A branch between two runs of steps, or a loop whose first run computes its condition."""

    is_loop: bool
    condition: HbmArray
    runs: Sequence[Sequence["Step"]]
    changed: Sequence[HbmArray]

    @property
    def inputs(self) -> list[HbmArray]:
        return [self.condition, *self.changed]


Step = Kernel | Move | Control


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for run in step.runs if isinstance(step, Control) else ():
            yield from walk(run)


class Eager:
    """What a `Runner` needs of `jax.lax`, for NumPy's arrays."""

    @staticmethod
    def cond(is_true: Any, if_true: Any, if_false: Any, state: Any) -> Any:
        return (if_true if is_true else if_false)(state)

    @staticmethod
    def while_loop(goes_on: Any, body: Any, state: Any) -> Any:
        while goes_on(state):
            state = body(state)
        return state

    @staticmethod
    def dynamic_slice(x: Any, starts: Sequence[Any], sizes: Sequence[int]) -> Any:
        clamped = np.clip(starts, 0, np.subtract(x.shape, sizes))
        return x[tuple(map(slice, clamped, clamped + sizes))]

    @classmethod
    def dynamic_update_slice(cls, x: Any, new: Any, starts: Sequence[Any]) -> Any:
        cls.dynamic_slice(x := x.copy(), starts, new.shape)[...] = new
        return x


@dataclass(frozen=True)
class Runner:
    """Runs steps with NumPy and `Eager`, or traces them with `jax.numpy` and `jax.lax`.

    If kernels can fail, memory holds the first `STATUS` to show that, then its kernel's number.
    """

    launch: Launch
    xp: Any
    lax: Any

    def run(self, steps: Sequence[Step], memory: Memory) -> Memory:
        memory = dict(memory)
        for step in steps:
            if isinstance(step, Move):
                memory[step.target.key] = self._moved(step, memory)
            elif isinstance(step, Control):
                memory |= self._controlled(step, memory)
            else:
                memory |= self._launched(step, memory)
        return memory

    def filled(self, fill: Fill) -> list[Any]:
        words = fill.target._replace(shape=()).split(fill.element)
        return [self.xp.broadcast_to(x, fill.target.stored_shape) for x in words]

    def _moved(self, move: Move, memory: Memory) -> list[Any]:
        parts = memory[move.source.key]
        if move.box:
            sizes = stored_shape(move.box.sizes)
            starts = [
                np.int32(x) if isinstance(x, int) else memory[x.key][0][0, 0]
                for x in (*[0] * (len(sizes) - len(move.box.sizes)), *move.box.starts)
            ]
            if move.into:
                pairs = zip(memory[move.into.key], parts, strict=True)
                return [
                    self.lax.dynamic_update_slice(x, y.reshape(sizes), starts) for x, y in pairs
                ]
            parts = [self.lax.dynamic_slice(x, starts, sizes) for x in parts]
        if move.order:
            parts = [x.squeeze().transpose(move.order) for x in parts]
        return [x.reshape(move.target.stored_shape) for x in parts]

    def _controlled(self, control: Control, memory: Memory) -> Memory:
        keys = [x.key for x in (*control.changed, STATUS) if x.key in memory]
        keys += [control.condition.key] * control.is_loop

        def through(steps: Sequence[Step]) -> Callable[[Any], Any]:
            def run(state: Sequence[Any]) -> list[Any]:
                after = self.run(steps, memory | dict(zip(keys, state, strict=False)))
                return [after[key] for key in keys]

            return run

        def holds(now: Memory) -> Any:
            # After a failed check, a loop may have lost its reason to end.
            is_healthy = now[STATUS.key][0][0, 0] == 0 if STATUS.key in now else True
            return (now[control.condition.key][0][0, 0] != 0) & is_healthy

        first, second = control.runs
        state = [memory[key] for key in keys[: len(keys) - control.is_loop]]
        if control.is_loop:
            state = self.lax.while_loop(
                lambda state: holds(dict(zip(keys, state, strict=True))),
                through([*second, *first]),
                through(first)(state),
            )
        else:
            state = self.lax.cond(holds(memory), through(first), through(second), state)
        return dict(zip(keys, state, strict=True))

    def _launched(self, kernel: Kernel, memory: Memory) -> Memory:
        taken = [
            self._as_taken(part, x)
            for x in kernel.inputs
            for part in (memory.get(x.key) or x.split(kernel.literals[x.key]))
        ]
        made = {
            x.key: [
                part[tuple(map(slice, x._replace(space="vmem").stored_shape))] for part in parts
            ]
            for x, parts in grouped(kernel.outputs, self.launch(kernel, taken))
        }
        if STATUS.key in made:
            old, new = memory[STATUS.key], [*made[STATUS.key], np.int32(kernel.number)]
            pairs = zip(new, old, strict=True)
            made[STATUS.key] = [self.xp.where(old[0][0, 0] == 0, *pair) for pair in pairs]
        return made

    def _as_taken(self, part: Any, array: HbmArray) -> Any:
        """A part as a kernel takes it: flat for scalar memory, or padded to whole tiles for DMA."""
        if part.shape == array.stored_shape or array.space == "smem":
            return part.reshape(array.stored_shape)
        pairs = zip(array.stored_shape, part.shape, strict=True)
        return self.xp.pad(part, [(0, padded - size) for padded, size in pairs])
