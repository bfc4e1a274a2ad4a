"""The rule for linalg ops. The body is replayed once, on arrays with one axis for each loop."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...ir import mlir, nests
from ...ir.combiners import COMBINERS
from ...ir.nests import Structured
from ..interpreter.scalars import as_unsigned
from ..interpreter.structured import extents_of, is_spreadable, spread, summed_product
from . import arrays, control, products
from .buffers import contents, updated
from .replay import Replay, rule
from .scalars import FUNCTIONS

_REDUCERS: dict[np.ufunc, Callable[..., Any]] = {
    np.add: lax.reduce_sum, np.multiply: lax.reduce_prod,
    np.maximum: lax.reduce_max, np.minimum: lax.reduce_min,
    np.fmax: jnp.nanmax, np.fmin: jnp.nanmin,
    np.bitwise_and: lax.reduce_and, np.bitwise_or: lax.reduce_or, np.bitwise_xor: lax.reduce_xor,
}  # fmt: skip
_ON_BOOLEANS: dict[np.ufunc, np.ufunc] = {np.add: np.bitwise_xor, np.multiply: np.bitwise_and}


@rule("linalg.*")
def _structured(replay: Replay, op: mlir.Operation, *operands: Any) -> list[Any]:
    nest, values = Structured(op), list(map(contents, operands))
    extents, count = extents_of(op, nest, values), nest.input_count
    outputs, outer = values[count:], replay.indices
    is_regular = all(map(is_spreadable, outputs, nest.dims[count:]))
    if all(extents) and nest.is_pure and is_regular and (not nest.reduced or nest.combiner()):
        outputs = _all_at_once(replay, nest, values, extents)
    elif all(extents):
        walked = nest.reduced if nest.is_pure else list(range(nest.rank))
        outputs = _in_order(replay, op, nest, values, extents, walked)
    replay.indices = outer
    return [x for pair in zip(operands[count:], outputs, strict=True) for x in updated(*pair)]


def _grid(extents: Sequence[int]) -> list[Any]:
    return list(jnp.indices(extents, np.int64, sparse=True))


def _gathered(spread: Any, dims: Sequence[int | None], extents: Sequence[int]) -> Any:
    """The inverse of `spread`, which also broadcasts."""
    order = sorted(range(len(dims)), key=lambda axis: dims[axis] or 0)
    sizes = [1 if (loop := dims[axis]) is None else extents[loop] for axis in order]
    full = jnp.broadcast_to(spread, [n if i in dims else 1 for i, n in enumerate(extents)])
    return full.reshape(sizes).transpose(np.argsort(order).tolist())


def _key(replay: Replay, indices: Sequence[Any]) -> list[Any]:
    return [nests.evaluate(index, replay.indices) for index in indices]


def _all_at_once(
    replay: Replay, nest: Structured, values: Sequence[Any], extents: Sequence[int]
) -> list[Any]:
    replay.indices = _grid(extents)
    elements = [
        (spread(value, dims, extents) if dims else value)
        if is_spreadable(value, dims)
        else arrays.element(value, _key(replay, indices))
        for value, dims, indices in zip(values, nest.dims, nest.indices, strict=True)
    ]
    if nest.reduced and (combiner := nest.combiner()):
        replay.values.update(zip(nest.block.arguments, elements, strict=True))
        results = [_reduce(replay, nest, extents, *combiner, elements[-1])]
    else:
        results = replay.run(nest.block, elements)
    pairs = zip(results, nest.dims[nest.input_count :], strict=True)
    return [_gathered(result, dims, extents) for result, dims in pairs]


def _in_order(
    replay: Replay,
    op: mlir.Operation,
    nest: Structured,
    values: Sequence[Any],
    extents: Sequence[int],
    walked: Sequence[int],
) -> list[Any]:
    """Steps through the `walked` loops one point at a time, and the others all at once."""
    count, sizes = nest.input_count, [extents[loop] for loop in walked]

    def step(number: Any, outputs: list[Any]) -> list[Any]:
        replay.indices = _grid([1 if loop in walked else n for loop, n in enumerate(extents)])
        for loop, size in zip(reversed(walked), reversed(sizes), strict=True):
            number, replay.indices[loop] = divmod(number, size)
        keys = [_key(replay, indices) for indices in nest.indices]
        elements = list(map(arrays.element, [*values[:count], *outputs], keys))
        return list(
            map(arrays.with_element, outputs, keys[count:], replay.run(nest.block, elements))
        )

    bounds = np.array([0, math.prod(sizes), 1])
    return control.loop(replay, op, list(bounds), values[count:], step)


def _reduce(
    replay: Replay,
    nest: Structured,
    extents: Sequence[int],
    name: str,
    term: mlir.Value,
    start: Any,
) -> Any:
    shape = [1 if loop in nest.reduced else size for loop, size in enumerate(extents)]
    start = jnp.broadcast_to(start, shape)
    replay.execute([op for op in nest.body if op != mlir.producer(nest.yielded[0])])
    if (product := summed_product(nest, name, term)) is not None:
        # The whole product was traced too, but nothing uses it, so it is never computed.
        return start + products.contract(replay, product, nest, extents)
    return combine(name, start, jnp.broadcast_to(replay.values[term], extents), nest.reduced)


def combine(name: str, start: Any, terms: Any, axes: Sequence[int]) -> Any:
    """`start` combined with all of `terms` along `axes`, by the scalar op `name`."""
    ufunc = COMBINERS[name].ufunc
    ufunc = _ON_BOOLEANS.get(ufunc, ufunc) if terms.dtype == bool else ufunc
    read = as_unsigned(terms) if COMBINERS[name].is_unsigned else terms
    total = _REDUCERS[ufunc](read, tuple(axes))
    if name in ("arith.maximumf", "arith.minimumf"):  # see `scalars._keeping_nan`
        total = jnp.where(jnp.isnan(terms).any(tuple(axes)), np.nan, total)
    return FUNCTIONS[name](start, total.astype(terms.dtype).reshape(start.shape))
