"""Traces a function again with its loops unrolled, for a back end that needs them so."""

import inspect
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..backends import protocol
from ..dsl.flow.attempts import MODEST_LIMIT
from ..dsl.flow.parallel import SCALAR_SHARES
from ..errors import ModelBuilderError, UnsupportedError
from ..ir import mlir, routines
from .program import Program

TAKE_ANY_LOOP = ("cpu", "interpreter")
_TAKE_BOUNDED_SIZES = ("tpu",)
_GPUS, _GPU_SHARES = ("cuda", "rocm", "vulkan"), 2**14  # each share of a reduction is one thread


def suited_to(
    backend: str, options: dict[str, Any], traced: Callable[..., Program], is_staged: bool
) -> Program:
    """The program for this back end. JAX may differentiate one that is staged."""
    token = SCALAR_SHARES.set(_GPU_SHARES if backend in _GPUS else SCALAR_SHARES.get())
    try:
        return _with_most_loops(backend, options, traced, is_staged)
    finally:
        SCALAR_SHARES.reset(token)


def _with_most_loops(
    backend: str, options: dict[str, Any], traced: Callable[..., Program], is_staged: bool
) -> Program:
    """The program with the most real loops that works."""
    if backend in _TAKE_BOUNDED_SIZES and not is_staged:
        program = traced(dynamic_sizes=True)
        if not program.has_guessed or not _is_refused(program, backend, options):
            return program
    program = traced(dynamic_sizes=backend in TAKE_ANY_LOOP and not is_staged)
    if program.has_guessed and is_staged and _may_lack_derivative(program):
        with suppress(ModelBuilderError):
            unrolled = traced(least_limit=MODEST_LIMIT)
            program = program if _may_lack_derivative(unrolled) else unrolled
    if (
        program.has_guessed
        and backend not in TAKE_ANY_LOOP
        and _is_refused(program, backend, options)
    ):
        with suppress(ModelBuilderError):  # then the back end's own refusal says more
            return traced(least_limit=math.inf)
    return program


def _may_lack_derivative(program: Program) -> bool:
    names = map(routines.rule_name, mlir.walk(program.module.operation))
    return any(name in ("scf.while", "mb.growable", "func.call") for name in names)


def _is_refused(program: Program, backend: str, options: dict[str, Any]) -> bool:
    names = inspect.signature(protocol.find(backend).lower).parameters
    taken = {name: value for name, value in options.items() if name in names}
    try:
        protocol.lower(backend, program.module, taken)
    except ModelBuilderError as error:
        return isinstance(error, UnsupportedError)
    return False
