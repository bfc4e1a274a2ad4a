"""Kernels on JAX's arrays and tracers."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np

from ...errors import ShapeError, TraceError, UnsupportedError
from .. import boundary
from ..variant import Variant
from . import jax_gradients  # noqa: F401  (registers its rules)
from .jax_primitive import Staged
from .splitting import Traced

_NUMBER_TYPES = {"i": int, "f": float, "c": complex}
_staged: WeakKeyDictionary[Variant, Staged] = WeakKeyDictionary()


def _stand_in(array: Any) -> np.ndarray[Any, Any]:
    if not isinstance(array.dtype, np.dtype):
        fix = "For a random key, pass jax.random.key_data(key)."
        raise TraceError(f"a kernel cannot take an array of {array.dtype}", fix=fix)
    return np.ndarray(array.shape, array.dtype, bytes(array.dtype.itemsize), 0, (0,) * array.ndim)


def stand_ins(leaves: Sequence[Any]) -> list[Any]:
    return [_stand_in(leaf) if isinstance(leaf, jax.Array) else leaf for leaf in leaves]


def number_type(leaf: Any) -> type | None:
    """Under `jax.jit` a Python number arrives as a weakly typed scalar, and it stays weak."""
    is_weak = isinstance(leaf, jax.Array) and not leaf.ndim and jax.typeof(leaf).weak_type
    return _NUMBER_TYPES.get(leaf.dtype.kind) if is_weak else None


def is_followed(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def on_host(leaves: Sequence[Any]) -> list[Any]:
    if any(map(is_followed, leaves)):
        fix = "Do this outside jax.jit and JAX's other transformations."
        raise TraceError("a JAX tracer has no data to run on", fix=fix)
    return [
        leaf.item() if number_type(leaf) else np.asarray(leaf) if _is_jax(leaf) else leaf
        for leaf in leaves
    ]


def _is_jax(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array)


def run(variant: Variant, leaves: Sequence[Any], stand_ins: Sequence[Any]) -> list[Any]:
    program, signature = variant.program, variant.signature
    arguments = variant.arguments(leaves)
    is_traced = any(map(is_followed, leaves))
    if any(parameter.written for parameter in signature.parameters):
        return _run_on_host(variant, leaves, is_traced)
    is_data_sized = any(result.is_data_sized for result in signature.results)
    if not is_traced and (is_data_sized or program.generators):
        return _run_on_host(variant, leaves, is_traced)
    variant.require_no_generators("traced by JAX")
    signature.require_known_shapes("JAX")
    examples = []
    for leaf, parameter in zip(variant.program.passed, signature.parameters, strict=True):
        number = parameter.kind == "scalar" and number_type(leaves[leaf])
        examples.append(number() if number else stand_ins[leaf])
    checked, sizes = boundary.check(signature, examples)
    operands = [
        x if _is_jax(x) else array.astype(parameter.dtype, copy=False)
        for x, array, parameter in zip(arguments, checked, signature.parameters, strict=True)
    ]
    if variant not in _staged:
        _staged[variant] = Staged(Traced.of(program), variant.backend, variant.options)
    try:
        return _staged[variant](operands, sizes)
    except UnsupportedError as error:
        if not error.fix and int in map(number_type, arguments):
            error.fix = "If an integer decides a shape, name it in jax.jit's static_argnums."
        raise


def _run_on_host(variant: Variant, leaves: Sequence[Any], is_traced: bool) -> list[Any]:
    """Runs what JAX cannot stage: writes to arguments, draws, and results sized by the data."""
    signature = variant.signature
    for leaf, parameter in zip(variant.program.passed, signature.parameters, strict=True):
        if parameter.written and (is_traced or _is_jax(leaves[leaf])):
            reason = "JAX arrays are immutable" if _is_jax(leaves[leaf]) else "JAX is tracing"
            fix = "Fill an mb.empty, or a .copy() of it, in the kernel and return that."
            raise ShapeError(f"{parameter.name} is written, but {reason}", fix=fix)
    pairs = zip(variant.run(on_host(leaves)), signature.results, strict=True)
    return [jax.device_put(x) if result.tied is None else x for x, result in pairs]
