"""Running a builder's functions and kernels: ModelRunner, and `interpret`."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .. import system
from ..backends import interpreter, protocol
from ..backends import symbols as c_symbols
from ..backends.interpreter.machine import CustomRule, Machine
from ..backends.protocol import CompilationOptions
from ..dsl.core import functions
from ..errors import BackendError, TraceError, UnsupportedError
from ..ir import gpu, mlir
from ..ir.mlir import ir
from ..ir.signature import Signature, defined_functions
from . import boundary
from .builder import ModelBuilder

PathLike = str | os.PathLike[str]
Workgroups = int | Sequence[int] | None


class _Compiled(NamedTuple):
    executable: Any
    signatures: dict[str, Signature]
    kernels: set[str]
    options: dict[str, Any]  # also keeps the symbols alive while native code can call them


class ModelRunner:
    """Compiles a builder, a module or MLIR text, and calls its functions and GPU kernels.

    The module is left as it is. `options` are the back end's own.

    >>> runner = mb.ModelRunner('''
    ...     func.func @twice(%x: f32) -> f32 {
    ...       %y = arith.addf %x, %x : f32
    ...       return %y : f32
    ...     }''')
    >>> runner.compile()
    >>> runner.invoke("twice", 1.5)
    np.float32(3.0)
    """

    def __init__(self, module: Any, backend: str = "cpu", **options: Any) -> None:
        if isinstance(module, str):
            try:
                module = ir.Module.parse(module, mlir.new_context())
            except ir.MLIRError as error:
                raise BackendError(f"cannot parse the module: {error}") from None
            # The language checks indices with ops of its own, which text need not have.
            module.operation.attributes["mb.unchecked"] = ir.UnitAttr.get(module.context)
        self.module = module.module if isinstance(module, ModelBuilder) else module
        if not isinstance(self.module, ir.Module):
            given = type(module).__name__
            raise TraceError(f"expected a builder, a module or MLIR text, not {given}")
        protocol.find(backend)
        self._backend, self._options = backend, options
        self._compiled: _Compiled | None = None
        self._lock = system.Lock()

    def compile(
        self,
        options: CompilationOptions | None = None,
        runtime_libraries: PathLike | Sequence[PathLike] = (),
        symbols: Mapping[str, Any] | None = None,
    ) -> None:
        """Compiles the module as it stands.

        Functions that it only declares are looked for in `symbols`, which holds ctypes functions,
        then in the shared `runtime_libraries`, in order, then in the process.
        """
        if not isinstance(options, CompilationOptions | None):
            raise TraceError(f"expected CompilationOptions, not {type(options).__name__}")
        symbols = {**self._options.get("symbols", {}), **(symbols or {})}
        symbols |= _exported(runtime_libraries, self.module, symbols)
        given = (("options", options), ("symbols", symbols))
        settings = self._options | {key: value for key, value in given if value}
        with self._lock:
            _require_bodies(self.module.operation)
            kernels = gpu.kernels(self.module)
            executable = protocol.compile(self._backend, _normalised(self.module), settings)
            entries = defined_functions(self.module) | kernels
            signatures = {name: Signature.of(op) for name, op in entries.items()}
            self._compiled = _Compiled(executable, signatures, set(kernels), settings)

    def _ready(self) -> _Compiled:
        with self._lock:
            if self._compiled is None:
                self.compile()
        assert self._compiled is not None
        return self._compiled

    def lower(self, **options: Any) -> str:
        """The back end's own IR, as text, under the options of the latest `compile`.

        The CPU takes `stage="fused"`, `"loops"`, `"llvm"` or `"asm"`.
        """
        settings = self._compiled.options if self._compiled else self._options
        with self._lock:
            _require_bodies(self.module.operation)
            return protocol.lower(self._backend, _normalised(self.module), settings | options)

    def invoke(self, name: str, *args: Any, workgroups: Workgroups = None) -> Any:
        """Calls a function, compiling first if need be. Gives None, its result, or a tuple.

        A GPU kernel is launched on `workgroups`: up to three counts, along x, y and z.
        """
        executable, signatures, kernels, _ = self._ready()
        if name not in signatures:
            fix = f"The functions are: {', '.join(signatures) or 'none'}."
            raise BackendError(f"no function {name!r} was compiled", fix=fix)
        launch = _launch_options(name, name in kernels, workgroups)
        if launch and not isinstance(executable, protocol.HasLaunch):
            fix = 'Use backend="vulkan", "rocm", "cuda" or "interpreter".'
            raise UnsupportedError(f"the {self._backend} back end has no GPU kernels", fix=fix)
        run = functools.partial(executable.launch if launch else executable.run, name, **launch)
        return functions.packed(_call(run, signatures[name], args))

    def save_spirv(self, name: str, path: PathLike) -> None:
        """Writes the SPIR-V binary of a GPU kernel to a file. This needs no device."""
        executable, _, kernels, _ = self._ready()
        if not isinstance(executable, protocol.HasSpirv):
            fix = 'Use backend="vulkan".'
            raise UnsupportedError(f"the {self._backend} back end makes no SPIR-V", fix=fix)
        if name not in kernels:
            fix = f"The kernels are: {', '.join(sorted(kernels))}."
            raise BackendError(f"no GPU kernel {name!r} was compiled", fix=fix)
        Path(path).write_bytes(executable.spirv(name))


def _normalised(module: mlir.Module) -> mlir.Module:
    """`module` without the affine dialect, which the language never emits and back ends lack."""
    if not any(op.name.startswith("affine.") for op in mlir.walk(module.operation)):
        return module
    protocol.verify(module.operation)
    copy = mlir.clone(module)
    mlir.run_passes(copy, "lower-affine")
    return copy


def _exported(
    paths: PathLike | Sequence[PathLike], module: mlir.Module, given: Mapping[str, Any]
) -> dict[str, Any]:
    """The functions that `module` declares, `given` lacks and the shared libraries have."""
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths
    try:
        libraries = [ctypes.CDLL(os.fspath(path)) for path in paths]
    except OSError as error:
        raise BackendError(f"cannot load a runtime library: {error}") from None
    found: dict[str, Any] = {}
    for op in mlir.operations(module.body):
        if op.name == "func.func" and mlir.attribute(op, "sym_name") not in given:
            name = c_symbols.c_name(op)
            for library in () if len(op.regions[0].blocks) or name in given else libraries:
                with contextlib.suppress(AttributeError):
                    found.setdefault(name, library[name])
    return found


def _require_bodies(root: mlir.Operation) -> None:
    """Explains the commonest invalid module better than MLIR's verifier does."""
    for op in mlir.operations(mlir.body(root)):
        if op.name == "gpu.module":
            _require_bodies(op)
        elif op.name in ("func.func", "gpu.func"):
            for block in op.regions[0].blocks:
                if not len(block.operations):
                    fix = "Build it in `with b.scope(f)`, or use FuncConfig(decl_only=True)."
                    message = f"'{mlir.attribute(op, 'sym_name')}' has no body"
                    raise BackendError(message, fix=fix, where=mlir.where(op))


def _launch_options(name: str, is_kernel: bool, workgroups: Workgroups) -> dict[str, Any]:
    """The extra arguments that a kernel needs and a function must not have."""
    if is_kernel and workgroups is None:
        raise TraceError(f"'{name}' is a GPU kernel", fix="Pass workgroups=(x, y, z).")
    if not is_kernel and workgroups is not None:
        raise TraceError(f"'{name}' is not a GPU kernel, so it takes no workgroups")
    return {"workgroups": gpu.triple(workgroups, "workgroups", 0)} if is_kernel else {}


def _call(
    run: Callable[..., Sequence[Any]], signature: Signature, args: Sequence[Any]
) -> list[Any]:
    results = boundary.call(signature, run, args)
    return [x for x, result in zip(results, signature.results, strict=True) if result.tied is None]


def interpret(
    function: mlir.Operation,
    *args: Any,
    custom_rules: Mapping[str, CustomRule] | None = None,
    symbols: Mapping[str, Any] | None = None,
    workgroups: Workgroups = None,
) -> list[Any]:
    """Runs one function, or one GPU kernel on `workgroups`, with NumPy. Gives a list of results.

    `custom_rules` maps an op's name to `rule(op, *operands) -> results`, adding to the built-in
    rules or replacing them.

    >>> b = mb.ModelBuilder()
    >>> f = b.make_function("twice", [b.f32], [b.f32])
    >>> with b.scope(f) as (x,):
    ...     b.ret(x + x)
    >>> mb.interpret(f, 3.0, custom_rules={"arith.addf": lambda op, a, b: [a * b]})
    [np.float32(9.0)]
    """
    kind = mlir.name_of(function) if isinstance(function, ir.Operation | ir.OpView) else None
    if kind not in ("func.func", "gpu.func"):
        given = kind or type(function).__name__
        raise TraceError(f"mb.interpret needs a function from make_function, not {given}")
    function = function.operation
    name = mlir.attribute(function, "sym_name")
    if not len(function.regions[0].blocks) or not len(mlir.body(function).operations):
        raise TraceError(f"mb.interpret cannot run '{name}', which has no body")
    protocol.verify(function)
    signature, machine = Signature.of(function), Machine(custom_rules or {}, symbols or {})
    launch = _launch_options(name, kind == "gpu.func", workgroups)
    start: Any = interpreter.gpu.launch if launch else interpreter.evaluate
    return _call(functools.partial(start, function, signature, machine, **launch), signature, args)
