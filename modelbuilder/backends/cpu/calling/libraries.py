"""The native libraries that kernels share. Each is generated once, cached, and never unloaded."""

import ctypes
import functools
import operator
import os
from collections.abc import Callable
from typing import Any

from .... import system
from ....errors import DomainError
from ....ir import mlir, trace
from ....ir.mlir import ir
from ... import cache
from ...llvm import codegen, unit
from ...llvm.target import MAX_THREADS, Target, host
from ..runtime import heap, microkernels, pool
from . import launcher, linking

lock = system.Lock()
_loaded: dict[str, tuple[Any, dict[str, int]]] = {}


def symbols_of(state: unit.Unit) -> dict[str, list[str]]:
    """The functions that a unit defines for others, and those that it only declares."""
    found: dict[str, list[str]] = {"defined": [], "declared": []}
    for op in mlir.operations(state.module.body):
        if op.name == "llvm.func" and "internal" not in mlir.attribute(op, "linkage", ""):
            found["defined" if len(op.regions[0].blocks) else "declared"].append(
                mlir.attribute(op, "sym_name")
            )
    return found


def emit(name: str) -> None:
    """Adds "core", "launcher", or one of the "matmul_KIND_BYTES" to the current unit."""
    if name == "core":
        heap.emit_library()
        pool.emit_library()
    elif name == "launcher":
        launcher.emit_library()
    else:
        microkernels.emit_library(microkernels.Tile.named(name))


def compiled(name: str, target: Target, emit: Callable[[str], None] = emit) -> cache.Entry:
    """A library's object file."""

    def build() -> cache.Entry:
        with (
            trace.activated(None),
            mlir.new_context(),
            ir.Location.unknown(),
            unit.building(unit.Unit(target)) as state,
        ):
            emit(name)
            return symbols_of(state), codegen.to_object(state)

    return cache.fetch(cache.key_of(name, target, launcher.LAYOUT), build)


def resolve(names: list[str]) -> dict[str, int]:
    """The addresses of those of `names` that NumPy and SciPy hold. The linker finds the rest."""
    return {name: address for name in names if (address := linking.address_of(name))}


def load(name: str) -> dict[str, int]:
    """The addresses of a library's functions in this process."""
    with lock:
        if name not in _loaded:
            facts, code = compiled(name, host())
            library = codegen.link(code, resolve(facts["declared"]), facts["defined"])
            _loaded[name] = library, {symbol: library[symbol] for symbol in facts["defined"]}
            if name == "core":
                _start(_loaded[name][1])
                # The whole common runtime is generated at one go, so that no later kernel waits.
                compiled(f"matmul_float32_{host().vector_bytes}", host())
        return _loaded[name][1]


def _start(core: dict[str, int]) -> None:
    os.register_at_fork(after_in_child=ctypes.PYFUNCTYPE(None)(core["mb_after_fork"]))
    _set_native_threads(get_num_threads())


def _checked(count: Any, source: str) -> int:
    try:
        number = int(count) if isinstance(count, str) else operator.index(count)
    except (TypeError, ValueError):
        number = 0
    if number < 1:
        raise DomainError(f"{source} must be a positive integer, not {count!r}")
    return min(number, MAX_THREADS)


@functools.cache
def _default_threads() -> int:
    return _checked(
        os.environ.get("MODELBUILDER_NUM_THREADS") or host().cores, "MODELBUILDER_NUM_THREADS"
    )


_chosen_threads: int | None = None


def get_num_threads() -> int:
    """How many threads kernels on the CPU may use, the calling one included."""
    return _chosen_threads or _default_threads()


def set_num_threads(count: int) -> None:
    """Sets how many threads kernels on the CPU may use, the calling one included.

    The default is MODELBUILDER_NUM_THREADS, or else the cores that the process may run on.
    """
    global _chosen_threads
    with lock:
        _chosen_threads = _checked(count, "the number of threads")
        if "core" in _loaded:
            _set_native_threads(_chosen_threads)


def _set_native_threads(count: int) -> None:
    ctypes.CFUNCTYPE(None, ctypes.c_int64)(_loaded["core"][1]["mb_set_threads"])(count)
