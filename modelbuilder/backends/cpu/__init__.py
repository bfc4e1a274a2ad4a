"""The CPU back end: fuses, vectorises and threads a module, and compiles that with LLVM."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ...errors import BackendError
from ...fusion import listing
from ...ir import mlir
from ...ir.signature import defined_functions
from .. import cache
from ..llvm import codegen, unit
from ..llvm.target import Schedule, Target, host
from ..protocol import CompilationOptions
from . import durations
from .calling import libraries
from .calling.executable import Code, Executable
from .loops import entry

_UNNOTICED = 2**28  # cycles; a kernel that ends sooner need not listen for Ctrl-C


def _settings(
    schedule: Schedule | None, options: CompilationOptions | None
) -> tuple[Schedule, CompilationOptions]:
    if not isinstance(schedule, Schedule | None) or not isinstance(
        options, CompilationOptions | None
    ):
        raise BackendError("schedule must be an mb.Schedule, and options an mb.CompilationOptions")
    return schedule or Schedule(), options or CompilationOptions()


@contextmanager
def _lowered(module: mlir.Module, *settings: Any) -> Iterator[tuple[unit.Unit, dict[str, str]]]:
    with unit.building(unit.Unit(*settings)) as state:
        entries = entry.emit_module(module)
        functions = defined_functions(module).values()
        state.polls = not all(durations.is_within(op, _UNNOTICED) for op in functions)
        yield state, entries


def fingerprint(module: mlir.Module) -> str:
    """A hash of all of the module: its ops, its constants, and the lines that errors will name."""
    digest = hashlib.sha256()

    class Sink:
        write = digest.update

    module.operation.write_bytecode(Sink())
    return digest.hexdigest()


def build(
    module: mlir.Module, target: Target, schedule: Schedule, options: CompilationOptions
) -> cache.Entry:
    """The module's object file, and the facts that loading it needs."""

    def generate() -> cache.Entry:
        with _lowered(module, target, schedule, options) as (state, entries):
            code = codegen.to_object(state)
            facts = {"entries": entries, "sites": state.sites, "hidden": state.hidden}
            facts |= {"imports": state.imports, "libraries": sorted(state.libraries)}
            return facts | libraries.symbols_of(state), code

    return cache.fetch(cache.key_of(fingerprint(module), target, schedule, options), generate)


def lower(
    module: mlir.Module,
    *,
    stage: str = "loops",
    schedule: Schedule | None = None,
    options: CompilationOptions | None = None,
    symbols: Mapping[str, Any] | None = None,
) -> str:
    """`stage` is "fused" for what shares a loop, "loops" for vectorised MLIR, "llvm", or "asm"."""
    if stage not in ("fused", "loops", "llvm", "asm"):
        fix = 'Choose "fused", "loops", "llvm" or "asm".'
        raise BackendError(f"there is no stage {stage!r}", fix=fix)
    if stage == "fused":
        with listing.recording() as fused, _lowered(module, host(), *_settings(schedule, options)):
            return str(fused)
    with _lowered(module, host(), *_settings(schedule, options)) as (state, _):
        if stage == "loops":
            mlir.run_passes(state.module, "canonicalize,cse")
            return str(state.module)
        optimised = codegen.to_llvm(state)
        machine = codegen.machine(state.target, state.options.llc_opt_level)
        return str(optimised if stage == "llvm" else machine.emit_assembly(optimised))


def compile(
    module: mlir.Module,
    *,
    schedule: Schedule | None = None,
    options: CompilationOptions | None = None,
    symbols: Mapping[str, Any] | None = None,
) -> Executable:
    built = build(module, host(), *_settings(schedule, options))
    return Executable(module, Code(module, built, symbols or {}))
