"""The gradient of an argument that `jax.vmap` shares among its examples.

Our backward kernel would write one gradient for each example, only for them to be summed. But its
transpose is linear, so JAX can map a replay of that and transpose it back, into one product.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ...backends.xla.executable import Replayed
from ...backends.xla.replay import RULES, Replay
from ...dsl.derivatives.rules.pointwise import GUARDED_PRODUCT
from ...ir import mlir, routines
from .jax_primitive import Call


def _guarded(gradient: Any, slope: Any) -> Any:
    return jnp.where(gradient == 0, 0, gradient * slope)


_times: Any = jax.custom_vjp(_guarded)
_times.defvjp(lambda g, x: (_guarded(g, x), x), lambda x, g: (_guarded(g, x), None))


def _select(replay: Replay, op: mlir.Operation, *operands: Any) -> list[Any]:
    if GUARDED_PRODUCT not in op.attributes:
        return [jnp.where(*operands)]
    product = op.operands[2].owner
    gradient, slope = jnp.broadcast_arrays(*(replay.values[x] for x in product.operands))
    return [_times(gradient, slope)]


def suits(backward: Call) -> bool:
    """Whether XLA can run this, and JAX can transpose it."""
    ops = list(mlir.walk(backward.staged.traced.function))
    names = set(map(routines.rule_name, ops))
    shapes = (getattr(x.type, "shape", ()) for op in ops for x in op.results)
    has_loop = any(name.startswith(("scf.", "mb.native.ufunc")) for name in names)
    return not has_loop and not any(mlir.DYNAMIC in shape for shape in shapes)


def transposed(
    pushforward: Call, point: Sequence[Any], zeros: Sequence[Any], cotangents: Sequence[Any]
) -> list[Any]:
    """The transpose of `pushforward(*point, *tangents)`, where `zeros` are like the tangents."""
    replayed = Replayed(pushforward.staged.module, {**RULES, "arith.select": _select})
    pullback = jax.vjp(lambda *given: pushforward.traced(replayed, *point, *given), *zeros)[1]
    return list(pullback(list(cotangents)))
