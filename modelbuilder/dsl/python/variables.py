"""`mb.var`: a value that loops and conditions can change."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...errors import ShapeError, TraceError
from ...ir import dtypes, trace
from ...ir.mlir import ir
from ...ir.registers import Reg
from ...ir.trace import emit
from ..core import operands
from ..core.cells import Cell
from ..core.values import Array, Value, Vector, describe, from_reg
from ..core.views import View


class Var:
    """A scalar, vector or array of fixed shape and dtype, read and assigned through `.value`."""

    def __init__(self, initial: Any, dtype: Any = None) -> None:
        initial = operands.scalar_if_no_axes(operands.as_operand(initial))
        self._casting: Any = "safe" if dtype is None else "same_kind"
        self._dtype = operands.result_type(initial) if dtype is None else dtypes.canonical(dtype)
        self._shape = getattr(initial, "shape", ())
        self._region = trace.current().region
        self._is_current: Callable[[Any], bool] = lambda value: False
        if isinstance(initial, Array):
            self._array: Array | None = initial.astype(self._dtype).copy()
            return
        reg = operands.to_reg(initial, self._dtype)
        slot = emit("memref.alloca", [[], []], ir.MemRefType.get([], reg.value.type))
        self._array, self._cell = None, Cell(slot, (), self._dtype)
        self._cell.store(View.whole(()), reg)

    @property
    def value(self) -> Any:
        if (array := self._array) is None:
            return from_reg(self._cell.load(View.whole(())))
        # A copy, since a later assignment must not change it. Until then, writes reach both.
        result, region = array.copy(), trace.current().region
        lead = array._cell.writes

        def mirror() -> Cell | None:
            nonlocal lead
            if trace.current().region is not region or array._cell.writes != lead:
                fix = "Write through the variable itself: v.value[...] = x."
                raise TraceError(
                    "this array was read from an mb.var earlier, or outside this region", fix=fix
                )
            return array._cell

        def follow(write: bool) -> None:
            nonlocal lead
            lead = array._cell.writes if write else lead

        result._cell.mirror, result._cell.on_access = mirror, follow
        self._is_current = lambda x: (
            x is result and array._cell.writes == lead and trace.current().region is region
        )
        return result

    @value.setter
    def value(self, new: Any) -> None:
        new = operands.scalar_if_no_axes(operands.as_operand(new))
        trace.require_visible(self._region)
        if trace.current().region.is_parallel_to(self._region):
            raise TraceError(
                "an mb.var from outside mb.prange is assigned inside it, so iterations would race",
                fix="Store each iteration's part in an array and reduce it after, or use mb.range.",
            )
        self._require_fits(new)
        if self._is_current(new):  # `v.value += x` has already written through
            return
        if self._array is not None:
            self._array[...] = new
        else:
            reg: Reg = operands.to_reg(new, self._dtype)
            self._cell.store(View.whole(()), reg.broadcast(self._shape))

    def _require_fits(self, new: Any) -> None:
        held = dtypes.describe(self._dtype, self._shape).removesuffix("[]")
        problem = f"an mb.var of {held} cannot hold {describe(new)}"
        wanted = operands.result_type(self._dtype, new) if operands.is_weak(new) else new.dtype
        if not np.can_cast(wanted, self._dtype, self._casting):
            raise TraceError(problem, fix="Give mb.var a dtype that fits, or convert with .astype.")
        if isinstance(new, Value) and new.ndim:
            if new.ndim != len(self._shape) or isinstance(new, Vector) != (self._array is None):
                raise ShapeError(problem)
            if isinstance(new, Vector) and new.shape != self._shape:
                raise ShapeError(problem)

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise TraceError("an mb.var was used directly", fix="Read and assign its .value.")

    __bool__ = __array__ = __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = __getitem__ = __setitem__ = _refuse
    __truediv__ = __rtruediv__ = __floordiv__ = __mod__ = __pow__ = __matmul__ = __neg__ = _refuse
    __and__ = __or__ = __invert__ = __abs__ = __index__ = __float__ = _refuse
    __hash__ = object.__hash__

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "value" and not name.startswith("_"):
            raise AttributeError(f"an mb.var has no attribute '{name}': assign to .value")
        super().__setattr__(name, value)


def var(initial: Any, dtype: Any = None) -> Var:
    """A variable that `mb.range`, `mb.while_` and `mb.if_` can carry.

    With a `dtype`, assigned values are rounded to it. Without one, it takes `initial`'s dtype and
    refuses values that would lose precision.

    >>> @mb.kernel
    ... def total(x):
    ...     so_far = mb.var(0.0, np.float32)
    ...     for i in mb.range(x.shape[0]):
    ...         so_far.value += x[i]
    ...     return so_far.value
    >>> total(np.arange(4, dtype=np.float32))
    np.float32(6.0)
    """
    return Var(initial, dtype)
