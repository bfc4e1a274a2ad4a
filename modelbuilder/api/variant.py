"""A function traced for one kind of call, together with the back end that runs it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ..backends import protocol
from ..errors import BackendError
from ..ir.signature import Signature, defined_functions
from . import autotune, boundary, patterns
from .program import Program


class Variant:
    """All that a kernel, or another library's adapter, needs to make a call."""

    def __init__(self, program: Program, backend: str, given_options: dict[str, Any]) -> None:
        self.program, self.backend, self.given_options = program, backend, given_options
        self.signature = Signature.of(defined_functions(program.module)[program.name])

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
        """A function that makes the call natively if it fits as it is, or else is `otherwise`."""
        executable = self.executable
        if isinstance(executable, protocol.HasShortcut) and (
            request := patterns.request(self.program, otherwise)
        ):
            return executable.shortcut(self.program.name, request)
        return otherwise
