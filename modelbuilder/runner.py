"""Running a builder's functions: ModelRunner, and `interpret`."""

import ctypes
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .backends import boundary, protocol
from .backends import symbols as c_symbols
from .backends.interpreter import evaluate
from .backends.interpreter.machine import CustomRule, Machine
from .backends.protocol import CompilationOptions
from .backends.signature import Signature, defined_functions
from .builder import ModelBuilder
from .dsl import functions, mlir
from .dsl.errors import BackendError, TraceError
from .dsl.mlir import ir


class ModelRunner:
    """Compiles a builder, a module or MLIR text, and calls its functions.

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
        self.module = module.module if isinstance(module, ModelBuilder) else module
        if not isinstance(self.module, ir.Module):
            raise TraceError(
                f"expected a builder, a module or MLIR text, not {type(module).__name__}"
            )
        protocol.find(backend)
        self._backend, self._options = backend, options
        self._compiled: tuple[protocol.Executable, dict[str, Signature]] | None = None

    def compile(
        self,
        options: CompilationOptions | None = None,
        runtime_libraries: Sequence[str | os.PathLike[str]] = (),
        symbols: Mapping[str, Any] | None = None,
    ) -> None:
        """Compiles the module as it stands.

        Functions that it only declares are looked for in `symbols`, which holds ctypes functions,
        then in the shared `runtime_libraries`, then in the process.
        """
        found = {**self._exported_by(runtime_libraries), **(symbols or {})}
        given = {key: value for key, value in (("options", options), ("symbols", found)) if value}
        executable = protocol.compile(self._backend, self.module, self._options | given)
        signatures = {name: Signature.of(op) for name, op in defined_functions(self.module).items()}
        self._compiled = (executable, signatures)

    def _exported_by(self, paths: Sequence[str | os.PathLike[str]]) -> dict[str, Any]:
        try:
            libraries = [ctypes.CDLL(os.fspath(path)) for path in reversed(paths)]
        except OSError as error:
            raise BackendError(f"cannot load a runtime library: {error}") from None
        names = [
            c_symbols.c_name(op)
            for op in mlir.operations(self.module.body)
            if op.name == "func.func"
        ]
        return {
            name: library[name] for library in libraries for name in names if hasattr(library, name)
        }

    def lower(self, **options: Any) -> str:
        """The back end's own IR, as text. The CPU takes `stage="loops"`, `"llvm"` or `"asm"`."""
        return protocol.lower(self._backend, self.module, self._options | options)

    def invoke(self, name: str, *args: Any) -> Any:
        """Calls a function, compiling first if need be. Gives None, its result, or a tuple."""
        if self._compiled is None:
            self.compile()
        assert self._compiled is not None
        executable, signatures = self._compiled
        if name not in signatures:
            listed = ", ".join(signatures) or "none"
            raise BackendError(
                f"no function '{name}' was compiled", fix=f"The functions are: {listed}."
            )
        return functions.packed(
            _call(functools.partial(executable.run, name), signatures[name], args)
        )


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
) -> list[Any]:
    """Runs one function with NumPy, and returns the list of its results.

    `custom_rules` maps an op's name to `rule(op, *operands) -> results`, adding to the built-in
    rules or replacing them.
    """
    if not isinstance(function, ir.Operation | ir.OpView) or mlir.name_of(function) != "func.func":
        raise TraceError(
            f"mb.interpret needs a function from make_function, not {type(function).__name__}"
        )
    protocol.verify(function.operation)
    if not len(function.regions[0].blocks):
        raise TraceError("mb.interpret cannot run a declaration")
    signature = Signature.of(function)
    machine = Machine(custom_rules or {}, symbols or {})
    return _call(
        functools.partial(evaluate, function.operation, signature, machine), signature, args
    )
