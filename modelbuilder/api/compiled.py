"""A kernel compiled for one signature."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import TraceError
from ..ir import trace
from . import trees
from .interop import frameworks
from .variant import Variant


@frameworks.known_to_dynamo
class Compiled:
    """What `kernel.compile` returns. Call it like the kernel, with arguments of the same types."""

    # A slot, so that a call reaches native code with no Python function in between.
    __slots__ = ("__call__", "__dict__", "__weakref__")
    __call__: Callable[..., Any]

    def __init__(self, variant: Variant, for_export: Callable[[], Variant] | None) -> None:
        self._variant, self._for_export = variant, for_export
        self.__call__ = variant.shortcut(functools.partial(_call, variant))

    def __repr__(self) -> str:
        signature = self._variant.signature
        return f"<compiled {signature.name}({', '.join(map(str, signature.parameters))})>"

    def export(
        self, folder: str | os.PathLike[str], *, name: str | None = None, cpu: str | None = None
    ) -> tuple[Path, Path]:
        """Writes NAME.h and NAME.o, for a C program that has no Python, and returns their paths.

        `name` defaults to the function's. `cpu` is one of LLVM's names, such as "x86-64-v3", and
        defaults to this machine's.

        >>> import tempfile
        >>> double = mb.kernel(lambda x: 2 * x).compile(mb.spec((None,), np.float32))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     header, _ = double.export(folder, name="twice")
        ...     print(*(line for line in header.read_text().split("\\n") if "int twice" in line))
        int twice(const float *x, float *result, int64_t x_size0);
        """
        from ..backends.cpu.calling import export  # few programs need it

        self._variant.require_cpu("exported")
        self._variant.require_no_generators("exported")
        variant = self._for_export() if self._for_export else self._variant
        program = variant.program
        if program.has_hidden_results:
            message = f"'{program.name}' rebinds parts of its arguments, which C cannot do"
            raise TraceError(
                message, fix="Return the new values, or assign in place: w[...] = new."
            )
        if name is None:
            name = "<lambda>" if program.name == "lambda" else program.name
        fixed = {program.passed.index(leaf): value for leaf, value in program.guards.items()}
        with trace.activated(None):
            header, code = export.build(program.module, name, cpu, fixed, variant.options)
        paths = Path(folder, f"{name}.h"), Path(folder, f"{name}.o")
        Path(folder).mkdir(parents=True, exist_ok=True)
        paths[0].write_text(header, encoding="utf-8")
        paths[1].write_bytes(code)
        return paths


def _call(variant: Variant, /, *args: Any, **kwargs: Any) -> Any:
    program, call = variant.program, trees.Call.of(args, kwargs, shares=False)
    if call.structure != program.structure:
        message = f"'{program.name}' was compiled for the arguments {list(program.names)}"
        raise TraceError(f"{message}, but got {len(args) + len(kwargs)} arranged differently")
    if needed := program.misfit(call):
        fix = "Compile it again, or call the kernel itself."
        raise TraceError(f"'{program.name}' was compiled for {needed}", fix=fix)
    return run(variant, call)


def run(variant: Variant, call: trees.Call) -> Any:
    """Makes a call that `variant` serves, converting whatever needs it."""
    leaves = list(call.leaves)
    for leaf in variant.program.fixed.keys() - variant.program.guards.keys():
        if leaf not in variant.program.generators:
            leaves[leaf] = None  # a constant, even if it is another library's array
    if framework := frameworks.among(leaves):
        results = framework.run(variant, leaves, framework.stand_ins(leaves))
    else:
        results = variant.run(leaves)
    return variant.program.assemble(call, results)
