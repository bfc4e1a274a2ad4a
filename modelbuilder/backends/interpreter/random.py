"""Rules for random numbers: calls of NumPy's own methods."""

import ast
from typing import Any

import numpy as np

from ...ir import mlir
from .. import generators
from .machine import Machine, rule


def _generator(handle: Any) -> Any:
    """One that the module has made is its own handle."""
    return generators.lent(int(handle)) if isinstance(handle, np.integer) else handle


@rule("mb.random.new")
def _new(machine: Machine, op: mlir.Operation, *entropy: Any) -> list[Any]:
    given = {key: ast.literal_eval(x) for key, x in mlir.attribute(op, "state", {}).items()}
    if mlir.attribute(op, "legacy"):
        legacy = np.random.RandomState()
        legacy.set_state(given | {"bit_generator": "MT19937", "state": given})
        return [legacy]
    generator = np.random.default_rng([int(x) % 2**64 for x in entropy] or None)
    if given:
        generator.bit_generator.state = given | {"bit_generator": "PCG64", "state": given}
    return [generator]


@rule("mb.random.seed")
def _seed(machine: Machine, op: mlir.Operation, handle: Any, seed: Any) -> list[Any]:
    _generator(handle).seed(seed)
    return []


@rule("mb.random.draw")
def _draw(machine: Machine, op: mlir.Operation, handle: Any, model: Any, *given: Any) -> list[Any]:
    generator, size = _generator(handle), model.shape
    method, dtype, is_legacy = machine.once(
        op, lambda op: [mlir.attribute(op, name) for name in ("method", "dtype", "legacy")]
    )
    if method == "permutation":
        drawn = generator.permutation(*size)
    elif method == "choice":
        drawn = generator.choice(*given, size, False, shuffle=mlir.attribute(op, "shuffle"))
    elif method == "integers":
        first, last = (np.asarray(x).view(dtype).tolist() for x in given)
        draw = generator.randint if is_legacy else generator.integers
        drawn = draw(first, np.array(last, object) + 1, size, dtype)
    else:
        narrow = {"dtype": dtype} if dtype == "float32" else {}
        drawn = getattr(generator, method)(*given, size=size, **narrow)
    return [machine.signless(np.asarray(drawn, dtype))]
