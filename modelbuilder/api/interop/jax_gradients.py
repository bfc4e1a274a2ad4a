"""JAX's derivatives of a kernel, which are kernels too.

Under any of JAX's differentiations a kernel becomes its forward function, and a linear primitive
that takes the residuals and the tangents. `jax.grad` only transposes that, into our backward
function. `jax.jvp` runs it, as the transpose of the backward function. Since each of these is a
kernel again, so is every higher derivative.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.extend
import jax.numpy as jnp
from jax.interpreters import ad, batching
from jax.interpreters import mlir as jax_mlir

from ...ir import dtypes
from . import jax_shared
from .jax_primitive import Call, Staged, eager_rule, kernel_p
from .splitting import split


class Derivative(NamedTuple):
    forward: Call
    backward: Call
    residuals: Sequence[int]


def _inexact_results(call: Call) -> list[int]:
    return [i for i, dtype in enumerate(call.dtypes) if dtypes.kind(dtype) in "fc"]


def _derivative(
    call: Call, types: Sequence[Any], moving: tuple[int, ...], keeps: bool
) -> Derivative:
    """The calls that differentiate `call`, on operands of these `types`, by the `moving` ones."""
    staged = call.staged

    def may_keep(dtype: dtypes.DType) -> bool:
        # JAX would narrow a 64-bit residual, as when it stacks those of a scan.
        return keeps and not (call.narrow and dtypes.real_part(dtype).itemsize == 8)

    if (key := (moving, call.shapes, keeps, call.narrow)) not in staged.derivatives:
        *functions, residuals = split(staged.traced, moving, call.shapes, may_keep)
        is_native = staged.backend == "cpu" or staged.is_replayed
        backend, options = (staged.backend, staged.options) if is_native else ("cpu", {})
        staged.derivatives[key] = *(Staged(x, backend, options, True) for x in functions), residuals
    forward, backward, residuals = staged.derivatives[key]
    further = forward.signature.results[len(call.shapes) :]
    added = (True,) * (len(residuals) + len(_inexact_results(call)))
    ranks = [len(parameter.shape) for parameter in staged.signature.parameters]
    return Derivative(
        call._replace(
            staged=forward,
            shapes=(*call.shapes, *(x.shape for x in further)),
            dtypes=(*call.dtypes, *(x.dtype for x in further)),
        )
        if further
        else call,
        call._replace(
            staged=backward,
            shapes=tuple(types[i].shape[types[i].ndim - ranks[i] :] for i in moving),
            dtypes=tuple(types[i].dtype for i in moving),
            maps=tuple((*mapped, *added) for mapped in call.maps),
        ),
        residuals,
    )


def _axes_without(call: Call, operand: int) -> tuple[int, ...]:
    """The axes of `jax.vmap` along which an operand is shared."""
    return tuple(axis for axis, mapped in enumerate(call.maps) if not mapped[operand])


def _pulled_back(
    backward: Call, moving: Sequence[int], known: Sequence[Any], cotangents: Sequence[Any]
) -> list[Any]:
    with jax.enable_x64(True):
        found = backward.bind(*known, *map(ad.instantiate_zeros, cotangents))
        shared = [_axes_without(backward, number) for number in moving]
        return [x.sum(axes) if axes else x for x, axes in zip(found, shared, strict=True)]


def _transpose(cotangents: Sequence[Any], *operands: Any, call: Call) -> list[Any]:
    """For a kernel that is linear, as the operator of one of JAX's iterative solvers is."""
    linear = tuple(i for i, x in enumerate(operands) if isinstance(x, ad.UndefinedPrimal))
    with jax.enable_x64(True):
        point = [ad.Zero(x.aval) if i in linear else x for i, x in enumerate(operands)]
        point = list(map(ad.instantiate_zeros, point))
    backward = _derivative(call, point, linear, keeps=False).backward
    found = _pulled_back(backward, linear, point, [cotangents[i] for i in _inexact_results(call)])
    return list(map(dict(zip(linear, found, strict=True)).get, range(len(operands))))


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    parameters, inexact = call.staged.signature.parameters, _inexact_results(call)
    moving = tuple(
        number
        for number, x in enumerate(tangents)
        if not isinstance(x, ad.Zero) and dtypes.kind(parameters[number].dtype) in "fc"
    )
    found = {}
    if moving and inexact:
        with jax.enable_x64(True):
            derivative = _derivative(call, list(map(jax.typeof, primals)), moving, keeps=True)
            outputs = derivative.forward.bind(*primals)
            known = [*primals, *(outputs[i] for i in derivative.residuals)]
            types = tuple(jax.typeof(outputs[i]).to_tangent_aval() for i in inexact)
            linear = Linear(derivative.backward, moving, types)
            changes = linear_p.bind(*known, *(tangents[i] for i in moving), linear=linear)
        found = dict(zip(inexact, changes, strict=True))
    else:
        outputs = call.bind(*primals)
    results = outputs[: len(call.dtypes)]
    zeros = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]
    return results, [found.get(number, zero) for number, zero in enumerate(zeros)]


@dataclass(frozen=True, repr=False)
class Linear:
    """The map from tangents to tangents, or its transpose. What `backward` knows comes first."""

    backward: Call
    moving: tuple[int, ...]
    types: tuple[Any, ...]  # of the results' tangents
    is_transposed: bool = False

    def __repr__(self) -> str:
        return f"{'pullback' if self.is_transposed else 'pushforward'}({self.backward!r})"

    def parted(self, operands: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        count = len(self.types if self.is_transposed else self.moving)
        return operands[:-count], operands[-count:]

    @property
    def shares(self) -> bool:
        """Whether a gradient is a sum over an axis of `jax.vmap`."""
        return any(_axes_without(self.backward, number) for number in self.moving)

    def pushforward(self, known: Sequence[Any]) -> tuple[Call, list[Any]]:
        """The transpose of the backward call, and its operands but for the tangents."""
        point = [*known, *(ad.instantiate_zeros(ad.Zero(x)) for x in self.types)]  # type: ignore[no-untyped-call]
        seeds = tuple(range(len(known), len(point)))
        call = _derivative(self.backward, point, seeds, keeps=False).backward
        maps = tuple((*x, *(x[number] for number in self.moving)) for x in self.backward.maps)
        return call._replace(maps=maps), point

    def __call__(self, *operands: Any) -> list[Any]:
        known, given = self.parted(operands)
        if self.is_transposed:
            return _pulled_back(self.backward, self.moving, known, given)
        with jax.enable_x64(True):
            call, point = self.pushforward(known)
        return call.bind(*point, *given)

    def lowered(self, *operands: Any) -> list[Any]:
        known, given = self.parted(operands)
        if self.is_transposed and jax_shared.suits(self.backward):
            tangents = [jnp.zeros_like(known[number]) for number in self.moving]
            return jax_shared.transposed(*self.pushforward(known), tangents, given)
        return self(*operands)


def _abstract_linear(*operands: Any, linear: Linear) -> Sequence[Any]:
    if linear.is_transposed:
        return [operands[number].to_tangent_aval() for number in linear.moving]
    return linear.types


def _transpose_linear(cotangents: Sequence[Any], *operands: Any, linear: Linear) -> list[Any]:
    known, given = linear.parted(operands)
    other = replace(linear, is_transposed=not linear.is_transposed)
    with jax.enable_x64(True):
        # Unless there is a sum to do better, the backward kernel needs nothing around it.
        apply = functools.partial(linear_p.bind, linear=other) if linear.shares else other
        pairs = zip(given, apply(*known, *map(ad.instantiate_zeros, cotangents)), strict=True)
    return [
        *[None] * len(known),
        *(y if isinstance(x, ad.UndefinedPrimal) else None for x, y in pairs),
    ]


def _batch_linear(operands: Sequence[Any], axes: Sequence[Any], *, linear: Linear) -> Any:
    with jax.enable_x64(True):
        results = jax.vmap(linear.__call__, tuple(axes))(*operands)
    return results, [0] * len(results)


def _jvp_linear(primals: Sequence[Any], tangents: Sequence[Any], *, linear: Linear) -> Any:
    moving = [i for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)]

    def restricted(*values: Any) -> list[Any]:
        return linear(*(dict(enumerate(primals)) | dict(zip(moving, values, strict=True))).values())

    with jax.enable_x64(True):
        return jax.jvp(restricted, [primals[i] for i in moving], [tangents[i] for i in moving])


def _lower_linear(context: Any, *operands: Any, linear: Linear) -> Any:
    with jax.enable_x64(True):
        return jax_mlir.lower_fun(linear.lowered, multiple_results=True)(context, *operands)


linear_p: Any = jax.extend.core.Primitive("modelbuilder_derivative")
linear_p.multiple_results = True
linear_p.def_impl(eager_rule(linear_p, "linear"))
linear_p.def_abstract_eval(_abstract_linear)
jax_mlir.register_lowering(linear_p, _lower_linear)
batching.primitive_batchers[linear_p] = _batch_linear
ad.primitive_jvps[linear_p], ad.primitive_transposes[linear_p] = _jvp_linear, _transpose_linear
ad.primitive_jvps[kernel_p], ad.primitive_transposes[kernel_p] = _jvp, _transpose
