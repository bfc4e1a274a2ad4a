"""Keeps 64-bit types inside a function, while JAX transforms it with `jax_enable_x64` off.

JAX transposes and batches a program long after tracing it, under whichever setting holds by then,
and some of its rules would narrow their results. So the function hides in a primitive, whose rules
turn the setting on before they look inside.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend
from jax.interpreters import ad, batching, mlir

Function = Callable[..., Sequence[Any]]

wide_p: Any = jax.extend.core.Primitive("with_x64")
wide_p.multiple_results = True


def call(function: Function, *operands: Any) -> list[Any]:
    """`function(*operands)`. The function must close over no tracer."""
    with jax.enable_x64(True):
        return wide_p.bind(*operands, program=jax.make_jaxpr(function)(*operands))


def tangents_of(
    function: Function, primals: Sequence[Any], tangents: Sequence[Any], results: Sequence[Any]
) -> list[Any]:
    """The second half of a JVP rule, for a primitive that computes what `function` does."""
    moving = {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}
    types = [jax.typeof(x).to_tangent_aval() for x in results]
    inexact = [i for i, type_ in enumerate(types) if type_.dtype != jax.dtypes.float0]

    def derivative(*operands: Any) -> Any:
        point, direction = operands[: len(primals)], operands[len(primals) :]
        restricted = _restricted(function, dict(enumerate(point)), list(moving), inexact)
        return jax.jvp(restricted, tuple(point[i] for i in moving), direction)[1]

    found = dict(zip(inexact, call(derivative, *primals, *moving.values()), strict=True))
    return [found.get(i, ad.Zero(type_)) for i, type_ in enumerate(types)]


def transposed(function: Function, cotangents: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
    """A transpose rule, for a primitive that computes what `function` does."""
    linear = [i for i, x in enumerate(operands) if isinstance(x, ad.UndefinedPrimal)]
    known = {i: x for i, x in enumerate(operands) if i not in linear}
    given = {i: x for i, x in enumerate(cotangents) if not isinstance(x, ad.Zero)}

    def transpose(*values: Any) -> Any:
        fixed = dict(zip(known, values, strict=False))
        restricted = _restricted(function, fixed, linear, list(given))
        examples = [ad.instantiate_zeros(ad.Zero(operands[i].aval)) for i in linear]  # type: ignore[no-untyped-call]
        return jax.linear_transpose(restricted, *examples)(list(values[len(known) :]))

    found = dict(zip(linear, call(transpose, *known.values(), *given.values()), strict=True))
    return [found.get(i) for i in range(len(operands))]


def _restricted(
    function: Function, fixed: dict[int, Any], inputs: Sequence[int], outputs: Sequence[int]
) -> Function:
    """`function`, from some of its operands to some of its results."""

    def restricted(*values: Any) -> list[Any]:
        operands = fixed | dict(zip(inputs, values, strict=True))
        results = function(*(operands[i] for i in sorted(operands)))
        return [results[i] for i in outputs]

    return restricted


def _run(*operands: Any, program: Any) -> Any:
    with jax.enable_x64(True):
        return jax.extend.core.jaxpr_as_fun(program)(*operands)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, program: Any) -> tuple[Any, Any]:
    function = functools.partial(_run, program=program)
    results = call(function, *primals)
    return results, tangents_of(function, primals, tangents, results)


def _transpose(cotangents: Sequence[Any], *operands: Any, program: Any) -> list[Any]:
    return transposed(functools.partial(_run, program=program), cotangents, operands)


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, program: Any) -> tuple[Any, Any]:
    results = call(jax.vmap(functools.partial(_run, program=program), tuple(axes)), *operands)
    return results, [0] * len(results)


def _lower(context: Any, *operands: Any, program: Any) -> Any:
    with jax.enable_x64(True):
        return mlir.lower_fun(_run, multiple_results=True)(context, *operands, program=program)


wide_p.def_impl(_run)
wide_p.def_effectful_abstract_eval(lambda *_, program: (program.out_avals, program.effects))
ad.primitive_jvps[wide_p], ad.primitive_transposes[wide_p] = _jvp, _transpose
batching.primitive_batchers[wide_p] = _batch
mlir.register_lowering(wide_p, _lower)
