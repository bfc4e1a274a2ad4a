"""A function as one object file, with its constants and the runtime inside, for C programs."""

import functools
import itertools
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from ....errors import DomainError, UnsupportedError
from ....ir import dtypes, mlir, routines, scf
from ....ir.dtypes import BOOL, I8, I32, I64
from ....ir.mlir import ir
from ....ir.registers import Reg
from ....ir.signature import Signature, defined_functions
from ... import cache, symbols
from ...llvm import codegen, constants, halves, unit
from ...llvm.functions import ERROR_WORDS, define
from ...llvm.pointers import ALIGNMENT, Pointer, call, stack, variable, words
from ...llvm.target import MAX_THREADS, Schedule, Target, host
from ...llvm.unit import ret
from ...protocol import CompilationOptions
from ..loops import entry
from ..loops.calls import import_name
from ..native import portable
from . import libraries, linking
from .header import REFUSED, Interface, Slot, require_name

# No C identifier has a dot, so these cannot meet the name that the user chose.
_ENTRY, _PUBLIC, _START, _ONCE = "mb.entry", "mb.public", "mb.start", "mb.once"
_VARIABLE, _QUOTA, _READ = "mb.variable", "mb.quota", "mb.read"
_TEXTS = {
    _VARIABLE: b"MODELBUILDER_NUM_THREADS\0",
    _QUOTA: b"/sys/fs/cgroup/cpu.max\0",
    _READ: b"r\0",
}
_MACOS_ONCE_INIT, _MACOS_ONLINE_CORES = 0x30B1BCBA, 58  # PTHREAD_ONCE_INIT, _SC_NPROCESSORS_ONLN
_CPU_SET_WORDS = 16
_ESCAPES = np.array([f"\\{byte:02X}" for byte in range(256)], "S3")

# LLVM does not tell a processor's features, and it aborts on a name that it does not know. So
# another process compiles a wide multiply-add, and we see which instructions that took.
_PROBE = """
import sys, llvmlite.binding as llvm
llvm.initialize_native_target(), llvm.initialize_native_asmprinter()
machine = llvm.Target.from_triple(sys.argv[1]).create_target_machine(cpu=sys.argv[2])
print(machine.emit_assembly(llvm.parse_assembly('''define <16 x float> @f(<16 x float> %x) {
    %y = call <16 x float> @llvm.fmuladd(<16 x float> %x, <16 x float> %x, <16 x float> %x)
    ret <16 x float> %y
}''')))
"""
_SIGNS = {"+avx": ("%ymm", "%zmm"), "+avx512f": ("%zmm",), "+fma": ("vfmadd213",)}


@functools.cache
def _named_target(cpu: str) -> Target:
    command = [sys.executable, "-c", _PROBE, host().triple, cpu]
    probe = subprocess.run(command, capture_output=True, text=True, check=False)
    if probe.returncode or "not a recognized processor" in probe.stderr or cpu in ("", "help"):
        fix = f"Use one of its names, such as {host().cpu!r}, which is this machine's."
        raise DomainError(f"LLVM cannot compile for the CPU {cpu!r} on {host().triple}", fix=fix)
    features = (name for name, signs in _SIGNS.items() if any(x in probe.stdout for x in signs))
    return Target(host().triple, cpu, ",".join(features), host().cores)


def _datum(name: str, dtype: dtypes.DType = I64) -> Pointer:
    """The address of data that `_data` will define."""
    with ir.InsertionPoint(unit.current().module.body):
        attributes = {
            "sym_name": ir.StringAttr.get(name),
            "global_type": ir.TypeAttr.get(dtypes.element_type(I8)),
            "linkage": ir.Attribute.parse("#llvm.linkage<external>"),
        }
        ir.Operation.create("llvm.mlir.global", attributes=attributes, regions=1)
    return Pointer.to(name, dtype)


def _data(named: Mapping[str, bytes], target: Target) -> Any:
    """An LLVM module of byte strings, which unlike arrays of numbers are quick to parse."""
    once = _MACOS_ONCE_INIT if target.is_macos else 0
    lines = [f'@"{_ONCE}" = global [2 x i64] [i64 {once}, i64 0]']
    for name, data in named.items():
        text = _ESCAPES[np.frombuffer(data, np.uint8)].tobytes().decode()
        lines.append(f'@"{name}" = constant [{len(data)} x i8] c"{text}", align {ALIGNMENT}')
    return llvm.parse_assembly("\n".join(lines))


def _emit_start() -> None:
    """Does for a C program what loading the runtime does for Python."""
    with define(_START, None, []):
        count, text = variable(0), call("getenv", [_datum(_VARIABLE)], Pointer)
        with scf.when(text.address.ne(0)):
            count[0] = call("atol", [text], I64)
        with scf.when(count[0] < 1):
            count[0] = _available_cores()
        call("mb_set_threads", [count[0].maximum(1).minimum(MAX_THREADS)])
        unit.declare("mb_after_fork", None, [])
        call("pthread_atfork", [Pointer.null(), Pointer.null(), Pointer.to("mb_after_fork")], I32)


def _available_cores() -> Reg:
    if unit.current().target.is_macos:
        return call("sysconf", [Reg.of(_MACOS_ONLINE_CORES, I32)], I64)
    mask, size = stack(I64, _CPU_SET_WORDS), 8 * _CPU_SET_WORDS
    status = call("sched_getaffinity", [Reg.of(0, I32), size, mask], I32)
    cores = status.eq(0).select(call("__sched_cpucount", [size, mask], I32), 1).cast(I64)
    return cores.minimum(_container_quota())


def _container_quota() -> Reg:
    """In whole cores, from a line such as "150000 100000". A quota of "max" reads as 0."""
    cores, file = variable(MAX_THREADS), call("fopen", [_datum(_QUOTA), _datum(_READ)], Pointer)
    with scf.when(file.address.ne(0)):
        line, rest, ten = stack(I8, 64), stack(I64), Reg.of(10, I32)
        with scf.when(call("fgets", [line, Reg.of(64, I32), file], Pointer).address.ne(0)):
            quota = call("strtol", [line, rest, ten], I64)
            period = call("strtol", [rest.follow(), rest, ten], I64)
            with scf.when((quota > 0) & (period > 0)):
                cores[0] = (quota + period - 1) / period
        call("fclose", [file], I32)
    return cores[0]


def _is_refused(
    interface: Interface, given: Mapping[Slot, Any], sizes: Sequence[Reg], shapes: Pointer
) -> Reg:
    """Whether a size is negative, or an array that is written overlaps another."""
    named, used = dict(zip(interface.sizes, sizes, strict=True)), itertools.count()
    spans, refused = [], Reg.of(False, BOOL)
    for slot, pointer in given.items():
        if not slot.by_value:
            length = unit.to_i64(slot.parameter.dtype.itemsize)
            for size in slot.parameter.shape:
                length *= shapes[next(used)] if slot.is_result else named.get(size, size)  # type: ignore[arg-type]
            spans.append((slot.is_written, pointer.address, pointer.address + length))
    for (a_written, *a), (b_written, *b) in itertools.combinations(spans, 2):
        if a_written or b_written:
            refused |= a[0].maximum(b[0]) < a[1].minimum(b[1])
    for value in sizes:
        refused |= value < 0
    return refused


def _emit_public(interface: Interface, hidden: Sequence[str]) -> None:
    signature, slots = interface.signature, interface.slots
    types = [slot.parameter.dtype if slot.by_value else Pointer for slot in slots]
    with define(_PUBLIC, I32, [*types, *[I64] * len(interface.sizes)]) as values:
        given, sizes = dict(zip(slots, values, strict=False)), values[len(slots) :]
        arguments: list[Any] = [0] * len(signature.parameters)
        results: list[Any] = [0] * len(signature.results)
        for number, value in interface.fixed.items():
            arguments[number] = variable(value, signature.parameters[number].dtype)
        for slot, value in given.items():
            place = variable(value, slot.parameter.dtype) if slot.by_value else value
            (results if slot.is_result else arguments)[slot.number] = place
        tables = words([*arguments, *map(_datum, hidden)]), words(sizes)
        shapes = stack(I64, sum(len(result.shape) for result in signature.results) + 1)
        call(f"{_ENTRY}_shapes", [*tables, shapes])
        status, error = variable(REFUSED, I32), stack(I64, ERROR_WORDS)
        with scf.when(~_is_refused(interface, given, sizes, shapes)):
            call("pthread_once", [_datum(_ONCE), Pointer.to(_START)], I32)
            error[0] = 0
            call(_ENTRY, [*tables, words(results), error], I32)
            status[0] = error[0].cast(I32)
        ret(status[0])
    if interface.has_dynamic_results:
        with define(f"{_PUBLIC}_shapes", None, [*[I64] * len(sizes), Pointer]) as (*sizes, out):
            call(f"{_ENTRY}_shapes", [Pointer.null(), words(sizes), out])


def _translated(state: unit.Unit, emit: Callable[[], None]) -> Any:
    with unit.building(state):
        emit()
        # In LLVM's global context, so that it can be linked with the others.
        return llvm.parse_bitcode(codegen.to_llvm(state).as_bitcode())


def _rename(linked: Any, public: Mapping[str, str], imports: Mapping[str, str]) -> None:
    """Hides all but `public`, so that several exported functions fit into one program."""
    for value in [*linked.functions, *linked.global_variables]:
        if value.name == "pool":  # they share one set of threads, if they lay it out alike
            value.name, value.linkage = f"mb.pool.{cache.key_of()[:16]}", "weak_any"
            value.visibility = "hidden"  # which a shared library needs
        elif value.name in halves.NAMES:  # LLVM has yet to write the calls to these
            value.linkage = "internal"
        elif not value.is_declaration and value.name not in public:
            value.name, value.linkage = f"{value.name}.local", "internal"
    for function in linked.functions:
        wanted = {**public, **imports}.get(function.name, function.name)
        function.name = wanted
        if function.name != wanted:  # LLVM has made it unique
            fix = "Give one of them another name."
            raise DomainError(f"the object would have two functions called {wanted!r}", fix=fix)


def _replace_shipped(linked: Any, target: Target) -> None:
    """Defines the routines that would have been found inside NumPy or SciPy, or refuses."""
    for name in [f.name for f in linked.functions if f.name.startswith(linking.PYTHON_ONLY)]:
        if not portable.covers(name):
            routine = " ".join(linking.parts_of(name))
            message = f"native code inside NumPy or SciPy cannot be exported: {routine}"
            raise UnsupportedError(message, fix="Do that step outside the kernel.")
        linked.link_in(_translated(unit.Unit(target), functools.partial(portable.emit, name)))


def build(
    module: mlir.Module,
    name: str,
    cpu: str | None,
    fixed: Mapping[int, Any],
    settings: Mapping[str, Any],
) -> tuple[str, bytes]:
    """The header and the object file for a module's one function.

    `fixed` holds the arguments whose values are built in, and `settings` what `compile` takes.
    """
    require_name(name)
    target = host() if cpu is None else _named_target(str(cpu))
    options = settings.get("options") or CompilationOptions()
    (function,) = defined_functions(module).values()
    Signature.of(function).require_known_shapes("a C caller")
    rules = {routines.rule_name(op): op for op in mlir.walk(function)}
    if "mb.print" in rules:
        message = "mb.print needs Python, so it cannot be exported"
        raise UnsupportedError(message, fix="Remove it.", where=mlir.where(rules["mb.print"]))
    with module.context, ir.Location.unknown():
        interface = Interface(name, Signature.of(function), fixed)
        state = unit.Unit(target, settings.get("schedule") or Schedule(), options)
        linked = _translated(state, lambda: entry.emit_function(module, function, _ENTRY))
        _replace_shipped(linked, target)
        arrays = constants.build(module, state.hidden)
        hidden = {f"mb.constant{number}": x.tobytes() for number, x in enumerate(arrays)}

        def emit_wrapper() -> None:
            _emit_start()
            _emit_public(interface, list(hidden))

        for part in ("core", *sorted(state.libraries)):
            linked.link_in(_translated(unit.Unit(target), functools.partial(libraries.emit, part)))
        linked.link_in(_translated(unit.Unit(target), emit_wrapper))
        linked.link_in(_data(hidden | _TEXTS, target))
        table = ir.SymbolTable(module.operation)
        imports = {import_name(i): symbols.c_name(table[x]) for i, x in enumerate(state.imports)}
    _rename(linked, {_PUBLIC: name, f"{_PUBLIC}_shapes": f"{name}_shapes"}, imports)
    code = bytes(codegen.machine(target, options.llc_opt_level).emit_object(linked))
    # Small matrices are factored in line, so it is the symbols that tell if LAPACK is needed.
    has_fortran = any(f.is_declaration and f.name.endswith("_") for f in linked.functions)
    weak = (f"-Wl,-U,_{f.name} " for f in linked.functions if f.linkage.name == "external_weak")
    lapack = f"-framework Accelerate {''.join(weak)}" if target.is_macos else "-llapack -lblas "
    flags = lapack * has_fortran + "-lm -lpthread"
    return interface.header(target.cpu, flags, state.sites), code
