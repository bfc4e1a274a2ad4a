"""A kernel compiled for one signature."""

import os
from pathlib import Path
from typing import Any

from ..errors import TraceError
from ..ir import trace
from . import trees
from .interop import frameworks
from .variant import Variant, no_shortcut


def is_flat(structure: Any) -> bool:
    """Whether a call's arguments are all positional leaves."""
    (_, _, positional), (_, keywords, _) = structure[2]
    return not keywords and not any(positional)


class Compiled:
    """What `kernel.compile` returns. Call it like the kernel, with arguments of the same types."""

    def __init__(self, variant: Variant) -> None:
        self._variant = variant
        self._direct = variant.shortcut(no_shortcut)
        self._flat = self._direct if is_flat(variant.program.structure) else no_shortcut

    def __repr__(self) -> str:
        signature = self._variant.signature
        return f"<compiled {signature.name}({', '.join(map(str, signature.parameters))})>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not kwargs and (result := self._flat(*args)) is not NotImplemented:
            return result
        leaves: list[Any] = []
        variant, program = self._variant, self._variant.program
        if trees.flatten((args, kwargs), leaves) != program.structure:
            message = f"'{program.name}' was compiled for the arguments {list(program.names)}"
            raise TraceError(f"{message}, but got {len(args) + len(kwargs)} arranged differently")
        if (result := self._direct(*leaves)) is not NotImplemented:
            return result
        for leaf, value in variant.fixed.items():
            if repr(leaves[leaf]) != repr(value):
                message = f"'{program.name}' was compiled for {program.names[leaf]} = {value!r}"
                fix = "Compile it again, or call the kernel itself."
                raise TraceError(f"{message}, not {leaves[leaf]!r}", fix=fix)
        if framework := frameworks.among(leaves):
            return program.assemble(framework.run(variant, leaves, framework.stand_ins(leaves)))
        return program.assemble(variant.run(leaves))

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
        program = self._variant.program
        if name is None:
            name = "<lambda>" if program.name == "lambda" else program.name
        fixed = {program.passed.index(leaf): value for leaf, value in program.guards.items()}
        with trace.activated(None):
            header, code = export.build(program.module, name, cpu, fixed, self._variant.options)
        paths = Path(folder, f"{name}.h"), Path(folder, f"{name}.o")
        Path(folder).mkdir(parents=True, exist_ok=True)
        paths[0].write_text(header, encoding="utf-8")
        paths[1].write_bytes(code)
        return paths
