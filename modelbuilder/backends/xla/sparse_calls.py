"""Each sparse routine as a call to hipSPARSE or cuSPARSE.

Those libraries trust their input, and a failed check does not stop an XLA program. So they get only
well-formed matrices: sorted, in range, and with as many entries as they are told.
"""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.experimental.sparse  # registers the libraries' handlers
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...errors import BackendError
from ...ir import mlir, routines
from ...ir.sparse_routines import format_of, keys
from ..gpu.native.chips import AMD, Maker
from ..interpreter.scalars import result_dtype
from . import sparse
from .replay import RULES, Replay, Rules, static

_NEEDS_DESCRIPTORS = jax.__version_info__ < (0, 12, 1)
_SMALLEST_GTSV = 3


@dataclass(frozen=True)
class Library:
    """One maker's library, and the rules that call it."""

    maker: Maker
    library: str  # the prefix of the custom calls' targets
    needs: str

    @property
    def platform(self) -> str:
        return self.maker.platform

    @property
    def _rules(self) -> Rules:
        return {
            **RULES,
            **dict.fromkeys(keys("todense"), self._todense),
            **dict.fromkeys(keys("fromdense"), self._fromdense),
            **dict.fromkeys(keys("matvec", "matmat"), self._product),
            "mb.sparse.gtsv2": self._gtsv,
        }

    def _device(self) -> Any:
        try:
            return jax.devices(self.platform)[0]
        except RuntimeError:
            return None

    def _call(
        self,
        op: mlir.Operation,
        format: str,
        operands: Sequence[Any],
        results: Sequence[tuple[tuple[int, ...], Any]],
        description: Sequence[Any],
        **attributes: Any,
    ) -> list[Any]:
        """Calls the routine `op`. Before JAX 0.12.1, `description` replaces its attributes."""
        name = f"{format}_{routines.rule_name(op).rpartition('_')[2]}"
        target, types = f"{self.library}_{name}_ffi", list(results)
        if _NEEDS_DESCRIPTORS:
            size, opaque = getattr(self._plugin(op), f"build_{name}_descriptor")(*description)
            types, attributes = [*types, ((size,), np.int8)], {"opaque": opaque}
        else:
            target += "_v2"
        shapes = [jax.ShapeDtypeStruct(*type_) for type_ in types]  # type: ignore[no-untyped-call]
        call = jax.ffi.ffi_call(target, shapes, vmap_method="sequential")
        return list(call(*operands, **attributes))[: len(results)]

    def _plugin(self, op: mlir.Operation) -> Any:
        if self._device() is None:
            raise BackendError(
                f"JAX {jax.__version__} can describe a {self.library} call only with a device",
                fix=f"Use JAX 0.12.1 or later, on Python 3.12; or {self.needs}.",
                where=mlir.where(op),
            )
        return getattr(importlib.import_module("jaxlib.gpu_sparse"), f"_{self.library}")

    def _todense(self, replay: Replay, op: mlir.Operation, data: Any, *rest: Any) -> list[Any]:
        shape = static(op, rest[2:])
        if not _suits_library(data.dtype, *shape, data.size):
            return sparse.todense(replay, op, data, *rest)
        data, rows, columns = _sorted_entries(op, data, rest[0], rest[1], shape)
        # The library stores entries rather than adding them, so each repeat carries the total.
        is_new = jnp.append(False, (rows[1:] != rows[:-1]) | (columns[1:] != columns[:-1]))
        group = jnp.cumsum(is_new, dtype=rows.dtype)
        totals = jnp.zeros_like(data).at[group].add(data, indices_are_sorted=True)[group]
        operands = _stored(format_of(op), totals, rows, columns, shape[0])
        description = (data.dtype, rows.dtype, *shape, data.size)
        return self._call(op, format_of(op), operands, [(shape, data.dtype)], description)

    def _fromdense(self, replay: Replay, op: mlir.Operation, dense: Any, nnz: Any) -> list[Any]:
        (size,), index = static(op, [nnz]), result_dtype(op, 1)
        if not _suits_library(dense.dtype, dense.size, size):
            return sparse.fromdense(replay, op, dense, nnz)
        count, is_csr = jnp.count_nonzero(dense), format_of(op) == "csr"
        # The library writes every nonzero, whether or not there is room, and nothing after them.
        dense, count = (jnp.where(count <= size, x, 0) for x in (dense, count))
        last = len(dense) + 1 if is_csr else size
        results = [((size,), dense.dtype), ((size,), index), ((last,), index)]
        *entries, second = self._call(
            op, format_of(op), [dense], results, (dense.dtype, index, *dense.shape, size)
        )
        second = second if is_csr else sparse.unpadded(second, count)
        return [*(sparse.unpadded(x, count) for x in entries), second]

    def _product(self, replay: Replay, op: mlir.Operation, data: Any, *rest: Any) -> list[Any]:
        first, second, *sizes, x = rest
        shape, transpose = static(op, sizes), bool(mlir.attribute(op, "transpose"))
        if not _suits_library(x.dtype, *shape, data.size, x.size):
            return sparse.product(replay, op, data, *rest)
        entries = _sorted_entries(op, data.astype(x.dtype), first, second, shape)
        description = [*[x.dtype] * 3, first.dtype, *shape, *x.shape[1:], data.size, transpose]
        # JAX does not test hipSPARSE's CSR products, since they have been seen to crash.
        format = "coo" if self.maker is AMD else format_of(op)
        if format == "coo" and x.ndim == 2:
            description += [1, data.size, x.size]  # one matrix in the batch, and the strides
        result = ((shape[transpose], *x.shape[1:]), x.dtype)
        operands = [*_stored(format, *entries, shape[0]), x]
        return self._call(op, format, operands, [result], description, transpose=transpose)

    def _gtsv(self, replay: Replay, op: mlir.Operation, *operands: Any) -> list[Any]:
        dl, d, du, b = operands
        if not b.size:
            return [b]
        extra = max(_SMALLEST_GTSV - len(d), 0)  # rows of the identity
        diagonals = [
            jnp.pad(x, (0, extra), constant_values=v) for x, v in ((dl, 0), (d, 1), (du, 0))
        ]
        padded, column_major = jnp.pad(b, [(0, extra), (0, 0)]), (1, 0)
        call = jax.ffi.ffi_call(
            f"{self.library}_gtsv2_ffi",
            padded,
            vmap_method="sequential",
            input_layouts=[None, None, None, column_major],
            output_layouts=column_major,
            input_output_aliases={3: 0},
        )
        return [call(*diagonals, padded)[: len(d)]]


def _suits_library(dtype: Any, *sizes: int) -> bool:
    """The libraries have no integer routines, and refuse the null pointer of an empty array."""
    return dtype.kind in "fc" and all(sizes)


def _sorted_entries(
    op: mlir.Operation, data: Any, first: Any, second: Any, shape: Sequence[int]
) -> tuple[Any, Any, Any]:
    """Values, rows and columns, in order. An entry outside the matrix becomes a zero at its end."""
    rows, columns = sparse.coordinates(op, first, second)
    last_row, last_column = (min(size - 1, np.iinfo(rows.dtype).max) for size in shape)
    inside = (rows >= 0) & (rows <= last_row) & (columns >= 0) & (columns <= last_column)
    data = jnp.where(inside, data, 0)
    rows, columns = jnp.where(inside, rows, last_row), jnp.where(inside, columns, last_column)
    in_order = jnp.where(rows[:-1] == rows[1:], columns[:-1] <= columns[1:], rows[:-1] < rows[1:])
    rows, columns, data = lax.cond(
        in_order.all(), lambda x: x, lambda x: lax.sort(x, num_keys=2), (rows, columns, data)
    )
    return data, rows, columns


def _stored(format: str, data: Any, rows: Any, columns: Any, height: int) -> list[Any]:
    """Sorted entries as the three arrays of a format."""
    if format == "coo":
        return [data, rows, columns]
    counts = jnp.zeros(height, rows.dtype).at[rows].add(1, indices_are_sorted=True)
    return [data, columns, jnp.cumulative_sum(counts, dtype=rows.dtype, include_initial=True)]
