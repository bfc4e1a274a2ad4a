"""A kernel compiled for one signature."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from . import _trees
from ._tracing import Program, Static
from .backends import boundary, protocol
from .backends.protocol import Shortcut
from .backends.signature import Signature, defined_functions
from .dsl.errors import TraceError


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
        self._signature = Signature.of(defined_functions(program.module)[program.name])
        self._executable = protocol.compile(backend, program.module, options)
        self._run = functools.partial(self._executable.run, program.name)
        self._direct = self._shortcut(no_shortcut)
        self._flat = self._direct if is_flat(program.structure) else no_shortcut

    def __repr__(self) -> str:
        listed = ", ".join(map(str, self._signature.parameters))
        return f"<compiled {self._program.name}({listed})>"

    def _shortcut(self, otherwise: Callable[..., Any]) -> Callable[..., Any]:
        """A function of the leaves that runs this kernel if they are clean, and `otherwise` if not."""
        program, make = self._program, getattr(self._executable, "shortcut", None)
        fixed = {i: kind.value for i, kind in enumerate(program.kinds) if isinstance(kind, Static)}
        if make is None or len(fixed) + len(self._passed) != len(program.kinds):
            return otherwise
        if any(
            isinstance(value, float | complex) and not value for value in program.guards.values()
        ):
            return otherwise  # == does not tell 0.0 from -0.0
        results = self._signature.results

        def finish(*arrays: Any) -> Any:
            return program.assemble(list(map(boundary.as_result, arrays, results)))

        only = program.outputs[0] if program.result_structure is None else -1
        plain = None if only == Static(type(None), None) else only
        is_plain = plain is None or (
            isinstance(plain, int) and plain >= 0 and results[plain].kind != "scalar"
        )
        request = Shortcut(
            len(program.kinds),
            self._passed,
            fixed | program.guards,
            plain if is_plain else finish,
            otherwise,
        )  # type: ignore[arg-type]
        return make(program.name, request)  # type: ignore[no-any-return]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not kwargs and (result := self._flat(*args)) is not NotImplemented:
            return result
        leaves: list[Any] = []
        program = self._program
        if _trees.flatten((args, kwargs), leaves) != program.structure:
            wanted = _trees.unflatten(program.structure, iter(program.names))
            message = f"'{program.name}' was compiled for the arguments {list(wanted[0])}"
            message += f" and {wanted[1]}" if wanted[1] else ""
            raise TraceError(f"{message}, but got {len(args) + len(kwargs)} arranged differently")
        if (result := self._direct(*leaves)) is not NotImplemented:
            return result
        fixed = {i: kind.value for i, kind in enumerate(program.kinds) if isinstance(kind, Static)}
        for leaf, value in (fixed | program.guards).items():
            if repr(leaves[leaf]) != repr(value):
                message = f"'{program.name}' was compiled for {program.names[leaf]} = {value!r}, not {leaves[leaf]!r}"
                raise TraceError(message, fix="Compile it again, or call the kernel itself.")
        return self._call_checked(leaves)

    def _call_checked(self, leaves: Sequence[Any]) -> Any:
        arguments = [leaves[leaf] for leaf in self._passed]
        return self._program.assemble(boundary.call(self._signature, self._run, arguments))
