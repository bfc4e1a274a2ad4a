"""Refuses what a TPU cannot do, at the line that asks for it."""

from collections.abc import Sequence

from ...errors import UnsupportedError
from ...ir import dtypes, effects, mlir, routines
from ...ir.walking import rule_for
from .kernels.host import MISSING, Host
from .kernels.terms import shape_of
from .loops.resident import RULES

_TERMINATORS = ("func.return", "linalg.yield", "scf.condition", "scf.reduce", "scf.yield")
_ELSEWHERE = 'Use backend="xla", which also runs on a TPU.'
_REASONS = {
    "mb.lapack": ("a TPU has no LAPACK", _ELSEWHERE),
    "mb.sparse": ("a TPU kernel cannot take sparse matrices", _ELSEWHERE),
    "mb.print": ("a TPU kernel cannot print", 'Return the value, or use backend="interpreter".'),
    "math.erfc": ("a TPU has no erfc", "Use 1 - erf(x), which loses the accuracy of its tail."),
}


def require_supported(
    ops: Sequence[mlir.Operation], host: Host, callers: tuple[mlir.Operation, ...] = ()
) -> None:
    for op in ops:
        if len(op.results) == 1 and host.has(op.result):
            continue
        name, where = routines.rule_name(op), mlir.where(op)
        if name not in _TERMINATORS and rule_for(op, RULES) is None:
            reason = next((text for key, text in _REASONS.items() if name.startswith(key)), None)
            if reason is None:
                _require_types(op)
            message, fix = reason or (f"{name} is not supported on a TPU", _ELSEWHERE)
            raise UnsupportedError(message, fix=fix, where=where)
        _require_types(op)
        if name == "func.call":
            callee = effects.callee_of(op)
            if not effects.has_body(callee) or callee in callers:
                raise UnsupportedError(
                    "a TPU kernel cannot call C functions, or itself", where=where
                )
            require_supported(mlir.operations(mlir.body(callee)), host, (*callers, callee))
        for block in (block for region in op.regions for block in region.blocks):
            require_supported(mlir.operations(block), host, callers)


def _require_types(op: mlir.Operation) -> None:
    for value in (*op.operands, *op.results):
        if (dtype := dtypes.dtype_of(value.type)) in MISSING:
            fixes = {
                dtypes.F16: "Use bfloat16 or float32.",
                dtypes.F64: "Use float32: np.zeros(n, np.float32), x.astype(np.float32) / 2.",
            }
            raise UnsupportedError(
                f"a TPU has no {dtype} ({dtypes.short_name(dtype)})",
                fix=fixes.get(dtype, "Keep the real and imaginary parts in two float32 arrays."),
                where=mlir.where(op),
            )
        if mlir.DYNAMIC in shape_of(value):
            raise UnsupportedError(
                "a TPU kernel needs every size to be static",
                fix="Give mb.spec fixed sizes. In a loop, take whole rows and mask them with "
                "np.where, or unroll it with Python's range.",
                where=mlir.where(op),
            )
