"""Our own GPU kernels inside an XLA program.

A loop, a user's kernel or a whole function is lowered by `gpu/` for the shapes at hand.
Its host function is replayed like any other code, and each launch in it becomes a custom call.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...errors import BackendError
from ...ir import dtypes, effects, gpu, mlir, trace
from ...ir.dtypes import DType
from ...ir.gpu import Triple
from ...ir.mlir import ir
from ...ir.signature import Signature
from ..gpu import launches, program
from ..gpu.native.layout import CLAIM, STATUS_WORDS, Layout, has_dynamic_arrays
from ..gpu.program import Known, Program
from ..gpu.rules import is_serial, suits_threads
from .buffers import Buffer, contents
from .executable import Replayed
from .launchers import Launcher
from .replay import NO_FAULT, RULES, Fault, Replay, Rules, is_traced, static

_CHOICES = ("loops", "all", "none")
_LOOPS = ("scf.parallel", "scf.for", "scf.while")
_UNKNOWN_GRID = 1024, 1, 1  # for a count that is known only on the device


def _flattened(array: Any) -> Any:
    array = jnp.asarray(array)
    return (jnp.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array).ravel()


def _unflattened(memory: Any, shape: Sequence[int], dtype: DType, offset: Any = 0) -> Any:
    width = 1 + (dtype.kind == "c")
    part = lax.dynamic_slice(memory, [offset * width], [math.prod(shape) * width])
    return (lax.complex(part[::2], part[1::2]) if width == 2 else part).reshape(shape)


def _outlined(loop: mlir.Operation, module: mlir.Module) -> tuple[mlir.Operation, list[mlir.Value]]:
    """A function that runs `loop`, and the values to call it with. Its buffers are whole ones."""
    ops: dict[mlir.Operation, None] = {}

    def add(op: mlir.Operation) -> None:
        for source in map(mlir.producer, mlir.free_values(op)):
            if source is not None and source.name in effects.VIEWS and source not in ops:
                add(source)
        ops[op] = None

    add(loop)
    name = f"mb.loop{len(module.body.operations)}"
    copies: dict[mlir.Value, mlir.Value] = {}
    with loop.location, ir.InsertionPoint(module.body):
        function = trace.create("func.func", [], [], 1, sym_name=name, sym_visibility="private")
        with trace.new_block(function):
            for op in ops:
                copies.update(
                    zip(op.results, op.clone(ir.InsertionPoint.current).results, strict=True)
                )
            trace.create("func.return")
        launches.replace_operands(function, copies)
        return function, launches.capture(function)


class WithKernels(Replayed):
    """`choice` says what to generate kernels for."""

    def __init__(
        self,
        module: mlir.Module,
        rules: Rules,
        device: Any,
        launcher: Launcher,
        choice: str,
        precision: str,
    ) -> None:
        if choice not in _CHOICES:
            fix = f"Choose from: {', '.join(_CHOICES)}."
            raise BackendError(f"the option kernels cannot be {choice!r}", fix=fix)
        own: dict[str, Any] = {
            "gpu.launch_func": self._launch,
            "mb.flatten": _flatten,
            "mb.unflatten": _unflatten,
            "memref.alloc": _allocate,
        }
        if choice != "none":
            own |= dict.fromkeys(_LOOPS, self._loop)
        super().__init__(module, {**rules, **own}, device, precision)
        self._launcher, self._choice = launcher, choice
        self._loops: dict[mlir.Operation, tuple[mlir.Operation, list[mlir.Value]]] = {}
        self._programs: dict[Any, Program | None] = {}
        self._layouts: dict[mlir.Operation, Layout] = {}
        self._grids: dict[str, Triple] = {}

    def launch(self, name: str, arguments: Sequence[Any], workgroups: Triple) -> list[Any]:
        kernel, key = gpu.kernels(self._module)[name], f"mb.{name}{workgroups}"
        self._functions[key], self._grids[key] = (kernel, Signature.of(kernel)), workgroups
        return self.run(key, arguments)

    def _call(self, replay: Replay, name: str, arguments: Sequence[Any]) -> list[Any]:
        function, grid = self._functions[name][0], self._grids.get(name, ())
        if (grid or self._choice == "all") and (found := self._program(function, arguments)):
            return self._run(replay, found, arguments, grid)
        return super()._call(replay, name, arguments)

    def _loop(self, replay: Replay, op: mlir.Operation, *operands: Any) -> Sequence[Any]:
        """A parallel loop gets many threads, and one over elements a single one."""
        if op.name == "scf.parallel":
            is_ours = suits_threads(op, [x if is_traced(x) else int(x) for x in operands])
        else:
            is_ours = is_serial(op)
        if is_ours and not len(op.results) and not _is_in_host(replay):
            if op not in self._loops:
                with trace.activated(None):
                    self._loops[op] = _outlined(op, self._module)
            function, captured = self._loops[op]
            arguments = [replay.values[value] for value in captured]
            memories = [x.allocation for x in arguments if isinstance(x, Buffer)]
            if len({*memories}) == len(memories) and (found := self._program(function, arguments)):
                return self._run(replay, found, arguments)
        return RULES[op.name](replay, op, *operands)

    def _program(self, function: mlir.Operation, arguments: Sequence[Any]) -> Program | None:
        """The program for these shapes and integers, unless only XLA can do this."""
        integers = {i: int(x) for i, x in enumerate(arguments) if isinstance(x, np.integer)}
        key = function, tuple(x.shape for x in arguments), tuple(integers.items())
        if key not in self._programs:
            known = Known(program.sizes_of(Signature.of(function), arguments), integers)
            with trace.activated(None), function.location:
                found = program.lower(self._module, function, known)
            is_for_xla = function.name == "func.func" and any(
                map(has_dynamic_arrays, found.kernels.values())
            )
            self._programs[key] = None if is_for_xla else found
        return self._programs[key]

    def _run(
        self, replay: Replay, found: Program, arguments: Sequence[Any], grid: Triple = ()
    ) -> list[Any]:
        signature = found.signature
        arrays = [*map(contents, arguments), *found.constants]
        memories = [Buffer.holding(replay, _flattened(x)) for x in arrays]
        returned = iter(replay.call(found.host, found.host_arguments(arguments, memories, grid)))

        def final(number: int) -> Any:
            return _unflattened(memories[number].read(), arrays[number].shape, arrays[number].dtype)

        for number, parameter in enumerate(signature.parameters):
            if parameter.written and parameter.kind == "memref":
                arguments[number].write(final(number))
        results = []
        for result in signature.results:
            if result.tied is None:
                memory = next(returned).read()
                shape = static(found.host, [next(returned) for _ in result.shape])
                results.append(_unflattened(memory, shape, dtypes.signless(result.dtype)))
            else:
                results.append(final(result.tied))
        return results

    def _launch(self, replay: Replay, op: mlir.Operation, *operands: Any) -> list[Any]:
        if op not in self._layouts:
            self._layouts[op] = Layout(launches.kernel_of(op))
        layout, arguments = self._layouts[op], operands[6:]
        grid = _UNKNOWN_GRID if is_traced(operands[0]) else static(op, operands[:3])
        if not all(grid):
            return []
        # After a failed check the program goes on, but no kernel may.
        status = jnp.zeros(STATUS_WORDS, np.int64)
        if replay.fault is not NO_FAULT:
            status = status.at[0].set(jnp.where(replay.fault.site < 0, 0, -1))
        arrays = [jnp.ravel(contents(x)) for x in arguments]
        is_blank = [isinstance(x, _Blank) and x.read() is x.zeros for x in arguments]
        *written, status = self._launcher(layout, grid, arrays, is_blank, status)
        targets = (x for x, is_written in zip(arguments, layout.written, strict=True) if is_written)
        for buffer, array in zip(targets, written, strict=True):
            buffer.write(array)
        if layout.checks:
            sites = jnp.array(list(map(replay.site_of, layout.checks)), np.int32)
            failure = Fault(sites[jnp.maximum(status[0] - 1, 0)], status[1:CLAIM])
            pairs = zip(failure, replay.fault, strict=True)
            replay.fault = Fault(*(jnp.where(status[0] > 0, new, old) for new, old in pairs))
        return []


@dataclass(frozen=True)
class _Blank(Buffer):
    """New memory of a host function. While it holds `zeros`, a kernel need not be given them."""

    zeros: Any


def _is_in_host(replay: Replay) -> bool:
    return bool(mlir.attribute(replay.callers[-1], "sym_name") == program.HOST)


def _allocate(replay: Replay, op: mlir.Operation, *sizes: Any) -> list[Any]:
    (buffer,) = RULES[op.name](replay, op, *sizes)
    return [_Blank(**vars(buffer), zeros=buffer.read()) if _is_in_host(replay) else buffer]


def _flatten(replay: Replay, op: mlir.Operation, array: Any) -> list[Any]:
    return [Buffer.holding(replay, _flattened(array))]


def _unflatten(replay: Replay, op: mlir.Operation, memory: Buffer, offset: Any, *sizes: Any) -> Any:
    return [_unflattened(memory.read(), static(op, sizes), dtypes.dtype_of(op.result.type), offset)]
