"""A function traced for one kind of call, together with the back end that runs it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ..backends import protocol
from ..errors import BackendError
from ..ir.signature import Signature, defined_functions
from . import autotune, boundary
from .program import Program, Static


def no_shortcut(*leaves: Any) -> Any:
    return NotImplemented


class Variant:
    """All that a kernel, or another library's adapter, needs to make a call."""

    def __init__(self, program: Program, backend: str, given_options: dict[str, Any]) -> None:
        self.program, self.backend, self.given_options = program, backend, given_options
        self.signature = Signature.of(defined_functions(program.module)[program.name])
        static = {i: kind.value for i, kind in enumerate(program.kinds) if isinstance(kind, Static)}
        self.fixed = static | program.guards  # the leaves that must have one value

    @functools.cached_property
    def options(self) -> dict[str, Any]:
        """The back end's options, with the schedule that autotuning has found."""
        options = self.given_options
        return autotune.tuned(self.program.module, options) if self.backend == "cpu" else options

    @functools.cached_property
    def executable(self) -> protocol.Executable:
        """Made when first used, since a call that JAX stages for another device never needs it."""
        return protocol.compile(self.backend, self.program.module, self.options)

    def arguments(self, leaves: Sequence[Any]) -> list[Any]:
        """The leaf for each of the signature's parameters."""
        return [leaves[leaf] for leaf in self.program.passed]

    def run(self, leaves: Sequence[Any]) -> list[Any]:
        """Checks the leaves, runs the kernel, and returns the signature's results."""
        run = functools.partial(self.executable.run, self.program.name)
        return boundary.call(self.signature, run, self.arguments(leaves))

    def require_cpu(self, purpose: str) -> None:
        if self.backend != "cpu":
            message = f"a kernel for the {self.backend} back end cannot be {purpose}"
            raise BackendError(message, fix='Use backend="cpu".')

    def shortcut(self, otherwise: Callable[..., Any]) -> Callable[..., Any]:
        """A function of the leaves. It runs this kernel if they are clean, or else `otherwise`."""
        program, executable = self.program, self.executable
        # The shortcut compares with ==, which does not tell 0.0 from -0.0.
        has_zero = any(isinstance(x, float | complex) and not x for x in program.guards.values())
        has_aliases = len({*self.fixed, *program.passed}) != len(program.kinds)
        if not isinstance(executable, protocol.HasShortcut) or has_aliases or has_zero:
            return otherwise
        request = protocol.Shortcut(
            len(program.kinds), program.passed, self.fixed, self._result(), otherwise
        )
        return executable.shortcut(program.name, request)

    def _result(self) -> int | Callable[..., Any] | None:
        """What a shortcut returns. A lone array, or None, needs no Python to put it together."""
        program, results = self.program, self.signature.results
        if program.result_structure is None:
            (only,) = program.outputs
            if isinstance(only, int) and results[only].kind != "scalar":
                return only
            if isinstance(only, Static) and only.value is None:
                return None
        return lambda *arrays: program.assemble(list(map(boundary.as_result, arrays, results)))
