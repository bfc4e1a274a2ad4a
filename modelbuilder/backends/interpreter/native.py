"""Rules for the routines that NumPy and SciPy ship: those libraries' own functions."""

import pkgutil
from typing import Any

import numpy as np

from ...ir import mlir
from .machine import Machine, rule


@rule("mb.native.ufunc")
def _ufunc(machine: Machine, op: mlir.Operation, *inputs: Any) -> list[Any]:
    ufunc, types = machine.once(
        op,
        lambda op: (
            pkgutil.resolve_name(mlir.attribute(op, "function")),
            tuple(map(np.dtype, mlir.attribute(op, "dtypes"))),
        ),
    )
    given = (np.asarray(x).view(dtype) for x, dtype in zip(inputs, types, strict=False))
    results = ufunc(*given, signature=types)
    return [machine.signless(np.asarray(x)) for x in (results if ufunc.nout > 1 else [results])]


@rule("mb.native.sort")
def _sort(machine: Machine, op: mlir.Operation, rows: Any, *places: Any) -> list[Any]:
    typed = rows.view(mlir.attribute(op, "dtype"))
    return [machine.signless(np.sort(typed, stable=mlir.attribute(op, "stable")))]


@rule("mb.native.argsort")
def _argsort(machine: Machine, op: mlir.Operation, rows: Any, *places: Any) -> list[Any]:
    return [np.argsort(rows.view(mlir.attribute(op, "dtype")), stable=mlir.attribute(op, "stable"))]


@rule("mb.native.fft")
def _fft(machine: Machine, op: mlir.Operation, array: Any, factor: Any, length: Any) -> list[Any]:
    kind, axis = mlir.attribute(op, "kind"), mlir.attribute(op, "axis")
    unscaled = "forward" if kind.startswith("i") else "backward"
    return [getattr(np.fft, kind)(array, length, axis, unscaled) * factor]
