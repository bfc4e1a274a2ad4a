"""One launch of a kernel as a JAX operation: a custom call to the driver, or to the simulator."""

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...ir.dtypes import NDArray
from ...ir.gpu import Triple
from .. import cache
from ..gpu import simulator
from ..gpu.native import codegen, drivers
from ..gpu.native.chips import Chip
from ..gpu.native.handler import Handler
from ..gpu.native.layout import Layout

_handlers: dict[str, tuple[Handler, bytes]] = {}  # XLA never forgets a target, so nor do we
_lock = threading.Lock()

# (layout, grid, arrays, whether each is blank, status) -> the written arrays, and then the status
Launcher = Callable[[Layout, Triple, Sequence[Any], Sequence[bool], Any], Sequence[Any]]


def _type_of(array: Any) -> Any:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)  # type: ignore[no-untyped-call]


class OnStream:
    """Launches on XLA's stream and buffers. With no devices, it only names targets."""

    def __init__(self, chip: Chip, ordinals: Sequence[int]) -> None:
        self.chip, self._ordinals = chip, ordinals
        self.launched: dict[Layout, None] = {}

    def __call__(
        self,
        layout: Layout,
        grid: Triple,
        arrays: Sequence[Any],
        is_blank: Sequence[bool],
        status: Any,
    ) -> Sequence[Any]:
        layout.require_fits(self.chip.maker, grid)
        self.launched[layout] = None
        grid, scratch_bytes = layout.fitted(grid)
        operands: list[Any] = []
        results: list[Any] = []
        aliases, sources = {}, []
        writes = [*layout.written, bool(layout.checks)]
        for array, is_written, is_new in zip(
            [*arrays, status], writes, [*is_blank, False], strict=True
        ):
            sources.append(~len(results) if is_written else len(operands))
            if is_written and not is_new:
                aliases[len(operands)] = len(results)
            results += [_type_of(array)] * is_written
            operands += [] if is_written and is_new else [array]
        sources.append(~len(results))
        results.append(_type_of(np.broadcast_to(np.uint8(0), max(scratch_bytes, 1))))
        target = self._target(layout, (*grid, *layout.size), sources)
        call = jax.ffi.ffi_call(
            target, results, vmap_method="sequential", input_output_aliases=aliases
        )
        *written, _ = call(*operands)
        return written if layout.checks else [*written, status]

    def _target(self, layout: Layout, sizes: Triple, sources: Sequence[int]) -> str:
        maker, key = self.chip.maker, cache.key_of(str(layout.kernel), self.chip, sizes, sources)
        target = f"modelbuilder_gpu_{key[:32]}"
        with _lock:
            if self._ordinals and target not in _handlers:
                binary = codegen.binary(layout, self.chip)
                functions = drivers.load(maker, binary, self._ordinals)
                handler = Handler(drivers.launcher(maker), functions, sizes, sources)
                capsule = jax.ffi.pycapsule(handler.function)  # type: ignore[no-untyped-call]
                jax.ffi.register_ffi_target(target, capsule, platform=maker.platform.upper())
                _handlers[target] = handler, binary
        return target


def simulated(
    layout: Layout, grid: Triple, arrays: Sequence[Any], is_blank: Sequence[bool], status: Any
) -> Sequence[Any]:
    """Launches in the interpreter."""
    given, writes = [*arrays, status], [*layout.written, True]
    types = [x.dtype for x in given]

    def run(*parts: Any) -> list[NDArray]:
        memories = [np.array(x).view(dtype) for x, dtype in zip(parts, types, strict=True)]
        simulator.launch(layout, layout.fitted(grid)[0], *memories)
        return [x.view(np.uint8) for x in itertools.compress(memories, writes)]

    # As bytes, because JAX would narrow 64-bit values on the thread that runs the callback.
    parts = [x.view(np.uint8) for x in given]
    results = list(map(_type_of, itertools.compress(parts, writes)))
    found = jax.pure_callback(run, results, *parts, vmap_method="sequential")
    return [
        jnp.asarray(x).view(t)
        for x, t in zip(found, itertools.compress(types, writes), strict=True)
    ]
