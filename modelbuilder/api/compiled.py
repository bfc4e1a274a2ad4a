"""A kernel compiled for one signature."""

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..backends import protocol
from ..backends.protocol import Shortcut
from ..errors import BackendError, TraceError
from ..ir import trace
from ..ir.signature import Signature, defined_functions
from . import autotune, boundary, trees
from .interop import frameworks
from .program import Program, Static


def no_shortcut(*leaves: Any) -> Any:
    return NotImplemented


def is_flat(structure: Any) -> bool:
    """Whether a call's arguments are all positional leaves."""
    (_, _, positional), (_, keywords, _) = structure[2]
    return not keywords and not any(positional)


class Compiled:
    """What `kernel.compile` returns. Call it like the kernel, with arguments of the same types."""

    def __init__(self, program: Program, backend: str, options: dict[str, Any]) -> None:
        self._program, self._passed = program, program.passed
        self._backend, self._given_options = backend, options
        self._signature = Signature.of(defined_functions(program.module)[program.name])
        static = {i: kind.value for i, kind in enumerate(program.kinds) if isinstance(kind, Static)}
        self._fixed = static | program.guards  # the leaves that must have one value
        self._has_aliases = len(static) + len(self._passed) != len(program.kinds)
        self._direct: Callable[..., Any] = no_shortcut
        self._flat = self._direct
        self._staged: Any = None  # its form for JAX, once that has been needed

    def __repr__(self) -> str:
        listed = ", ".join(map(str, self._signature.parameters))
        return f"<compiled {self._program.name}({listed})>"

    @functools.cached_property
    def _options(self) -> dict[str, Any]:
        options = self._given_options
        return autotune.tuned(self._program.module, options) if self._backend == "cpu" else options

    @functools.cached_property
    def _executable(self) -> protocol.Executable:
        """Made when first used, since a call that JAX stages for another device never needs it."""
        return protocol.compile(self._backend, self._program.module, self._options)

    def _load(self) -> None:
        """Compiles now, and opens the quick way in for calls of this object."""
        self._direct = self._shortcut(no_shortcut)
        self._flat = self._direct if is_flat(self._program.structure) else no_shortcut

    def _shortcut(self, otherwise: Callable[..., Any]) -> Callable[..., Any]:
        """A function of the leaves. It runs this kernel if they are clean, or else `otherwise`."""
        program, make = self._program, getattr(self._executable, "shortcut", None)
        # The shortcut compares with ==, which does not tell 0.0 from -0.0.
        has_zero = any(isinstance(x, float | complex) and not x for x in program.guards.values())
        if make is None or self._has_aliases or has_zero:
            return otherwise
        request = Shortcut(len(program.kinds), self._passed, self._fixed, self._result(), otherwise)
        return make(program.name, request)

    def _result(self) -> int | Callable[..., Any] | None:
        """What a shortcut returns. A lone array, or None, needs no Python to put it together."""
        program, results = self._program, self._signature.results
        if program.result_structure is None:
            (only,) = program.outputs
            if isinstance(only, int) and results[only].kind != "scalar":
                return only
            if isinstance(only, Static) and only.value is None:
                return None
        return lambda *arrays: program.assemble(list(map(boundary.as_result, arrays, results)))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not kwargs and (result := self._flat(*args)) is not NotImplemented:
            return result
        leaves: list[Any] = []
        program = self._program
        if trees.flatten((args, kwargs), leaves) != program.structure:
            message = f"'{program.name}' was compiled for the arguments {list(program.names)}"
            raise TraceError(f"{message}, but got {len(args) + len(kwargs)} arranged differently")
        if (result := self._direct(*leaves)) is not NotImplemented:
            return result
        for leaf, value in self._fixed.items():
            if repr(leaves[leaf]) != repr(value):
                message = f"'{program.name}' was compiled for {program.names[leaf]} = {value!r}"
                fix = "Compile it again, or call the kernel itself."
                raise TraceError(f"{message}, not {leaves[leaf]!r}", fix=fix)
        if framework := frameworks.among(leaves):
            return framework.call(self, leaves, framework.stand_ins(leaves))
        return self._call_checked(leaves)

    def _results_for(self, leaves: Sequence[Any]) -> list[Any]:
        """Checks the leaves, runs the kernel, and returns the results of its IR."""
        run = functools.partial(self._executable.run, self._program.name)
        return boundary.call(self._signature, run, [leaves[leaf] for leaf in self._passed])

    def _call_checked(self, leaves: Sequence[Any]) -> Any:
        return self._program.assemble(self._results_for(leaves))

    def _require_cpu(self, purpose: str) -> None:
        if self._backend != "cpu":
            message = f"a kernel for the {self._backend} back end cannot be {purpose}"
            raise BackendError(message, fix='Use backend="cpu".')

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

        self._require_cpu("exported")
        program = self._program
        if name is None:
            name = "<lambda>" if program.name == "lambda" else program.name
        fixed = {self._passed.index(leaf): value for leaf, value in program.guards.items()}
        with trace.activated(None):
            header, code = export.build(program.module, name, cpu, fixed, self._options)
        paths = Path(folder, f"{name}.h"), Path(folder, f"{name}.o")
        Path(folder).mkdir(parents=True, exist_ok=True)
        paths[0].write_text(header, encoding="utf-8")
        paths[1].write_bytes(code)
        return paths
