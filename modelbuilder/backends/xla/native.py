"""Rules for those of NumPy's and SciPy's native routines that JAX has too."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.scipy import special

from ...errors import UnsupportedError
from ...ir import dtypes, mlir
from .replay import Replay, rule, static

_SPECIAL = "betainc entr erfinv gammainc gammaincc gammaln i0e i1e log_ndtr logit ndtr ndtri"
_SPECIAL += " rel_entr xlog1py xlogy"
_UFUNCS = {
    **{f"numpy.{name}": getattr(jnp, name) for name in ("gcd", "lcm", "nextafter")},
    **{f"scipy.special.{x}": getattr(special, x) for x in _SPECIAL.split()},
}


@rule("mb.native.ufunc")
def _ufunc(replay: Replay, op: mlir.Operation, *inputs: Any) -> list[Any]:
    name, types = mlir.attribute(op, "function"), list(map(np.dtype, mlir.attribute(op, "dtypes")))
    if name not in _UFUNCS or any(dtype.kind == "c" for dtype in types):
        fix = 'Use backend="cpu".'
        raise UnsupportedError(f"{name} is not supported on XLA", fix=fix, where=mlir.where(op))
    given = (jnp.asarray(x).astype(dtype) for x, dtype in zip(inputs, types, strict=False))
    return [_UFUNCS[name](*given).astype(dtypes.signless(types[-1]))]


def _typed(op: mlir.Operation, rows: Any) -> Any:
    return jnp.asarray(rows).astype(mlir.attribute(op, "dtype"))


@rule("mb.native.sort")
def _sort(replay: Replay, op: mlir.Operation, rows: Any, *places: Any) -> list[Any]:
    return [jnp.sort(_typed(op, rows)).astype(rows.dtype)]


@rule("mb.native.argsort")
def _argsort(replay: Replay, op: mlir.Operation, rows: Any, *places: Any) -> list[Any]:
    return [jnp.argsort(_typed(op, rows)).astype(np.int64)]


@rule("mb.native.fft")
def _fft(replay: Replay, op: mlir.Operation, array: Any, factor: Any, length: Any) -> list[Any]:
    kind, axis, (n,) = mlir.attribute(op, "kind"), mlir.attribute(op, "axis"), static(op, [length])
    unscaled = "forward" if kind.startswith("i") else "backward"
    return [getattr(jnp.fft, kind)(array, n, axis, unscaled) * factor]
