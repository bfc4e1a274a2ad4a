"""A function traced for one kind of call, together with the back end that runs it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..backends import generators, protocol
from ..errors import BackendError, UnsupportedError
from ..ir.dtypes import NDArray
from ..ir.signature import Signature, defined_functions
from . import autotune, boundary, patterns, strides
from .program import Program

_EXACT_LAYOUTS = 4  # after these, long strides are left dynamic
_MOST_LAYOUTS = 32  # after these, arguments are copied


class Variant:
    """All that a kernel, or another library's adapter, needs to make a call."""

    def __init__(self, program: Program, backend: str, given_options: dict[str, Any]) -> None:
        self.program, self.backend, self.given_options = program, backend, given_options
        whole = Signature.of(defined_functions(program.module)[program.name])
        self.signature = replace(whole, parameters=whole.parameters[: len(program.passed)])
        self._strided: dict[strides.Layout, Variant] = {}

    @functools.cached_property
    def options(self) -> dict[str, Any]:
        """The back end's options, with the schedule that autotuning has found."""
        options = self.given_options
        return autotune.tuned(self.program.module, options) if self.backend == "cpu" else options

    @functools.cached_property
    def executable(self) -> protocol.Executable:
        """Made when first used, since a call that JAX stages for another device never needs it."""
        return protocol.compile(self.backend, self.program.module, self.options)

    @property
    def has_guessed_shapes(self) -> bool:
        """Whether a result's shape is left to run time, though another trace might fix it."""
        return self.program.has_guessed and any(x.is_data_sized for x in self.signature.results)

    def arguments(self, leaves: Sequence[Any]) -> list[Any]:
        """The leaf for each of the signature's parameters."""
        return [leaves[leaf] for leaf in self.program.passed]

    def run(self, leaves: Sequence[Any]) -> list[Any]:
        """Checks the leaves, runs the kernel, and returns the signature's results."""
        arguments = self.arguments(leaves)
        given = boundary.check(self.signature, arguments)[0]
        variant = self._for_arrays(given)
        bare = functools.partial(variant.executable.run, self.program.name)
        sources = [leaves[x] if isinstance(x, int) else x for x in self.program.generators]
        with_handles = generators.holding if self.backend == "cpu" else generators.lending

        def run(arrays: list[NDArray]) -> Any:
            return with_handles(sources, lambda more: bare([*arrays, *map(np.array, more)]))

        return boundary.call_checked(variant.signature, run, arguments, given)

    def for_strides(self, leaves: Sequence[Any]) -> "Variant":
        """The variant that `run` hands these leaves to."""
        arguments = self.arguments(leaves)
        if all(x.flags.c_contiguous for x in arguments if isinstance(x, np.ndarray)):
            return self
        return self._for_arrays(boundary.check(self.signature, arguments)[0])

    def _for_arrays(self, arrays: Sequence[NDArray]) -> "Variant":
        if self.backend != "cpu":
            return self
        layout = strides.layout_of(self.signature, arrays, is_exact=True)
        if layout not in self._strided and len(self._strided) >= _EXACT_LAYOUTS:
            layout = strides.layout_of(self.signature, arrays, is_exact=False)
        if not any(layout) or (layout not in self._strided and len(self._strided) >= _MOST_LAYOUTS):
            return self
        if layout not in self._strided:
            module = strides.with_layout(self.program.module, self.program.name, layout)
            self._strided[layout] = Variant(
                replace(self.program, module=module), "cpu", self.options
            )
        return self._strided[layout]

    def require_no_generators(self, purpose: str) -> None:
        if self.program.generators:
            raise UnsupportedError(
                f"a kernel that draws from a generator outside it cannot be {purpose}",
                fix="Pass the random numbers in, or a seed for np.random.default_rng(seed).",
            )

    def require_cpu(self, purpose: str) -> None:
        if self.backend != "cpu":
            message = f"a kernel for the {self.backend} back end cannot be {purpose}"
            raise BackendError(message, fix='Use backend="cpu".')

    def shortcut(self, otherwise: Callable[..., Any]) -> Callable[..., Any]:
        """A function that makes the call natively if it fits as it is, or else is `otherwise`."""
        executable = self.executable
        for x in self.signature.parameters:  # only the boundary can tell if one overlaps itself
            if x.written and x.strides and any(isinstance(n, str) for n in (*x.shape, *x.strides)):
                return otherwise
        request = patterns.request(self.program, otherwise)
        if not (request and isinstance(executable, protocol.HasShortcut)):
            return otherwise
        native = functools.partial(executable.shortcut, self.program.name)
        if self.program.generators:
            return patterns.with_generators(self.program, request, native)
        return native(request)
