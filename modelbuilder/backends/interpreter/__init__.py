"""The NumPy interpreter, which defines what a module means."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...ir import mlir
from ...ir.gpu import Triple, kernels
from ...ir.signature import Signature, defined_functions
from . import (  # noqa: F401  (they fill the rule table)
    arrays,
    control,
    gpu,
    lapack,
    native,
    random,
    scalars,
    sparse,
    structured,
    tpu,
    vectors,
)
from .machine import CustomRule, Machine


class Interpreted:
    """Functions that run by walking their IR."""

    def __init__(
        self,
        module: mlir.Module,
        custom_rules: Mapping[str, CustomRule] | None,
        symbols: Mapping[str, Any] | None,
    ) -> None:
        self._module = module  # its ops do not keep it alive
        self._functions = {
            name: (op, Signature.of(op)) for name, op in defined_functions(module).items()
        }
        self._kernels = {name: (op, Signature.of(op)) for name, op in kernels(module).items()}
        self._custom_rules, self._symbols = custom_rules or {}, symbols or {}

    def run(self, name: str, arguments: Sequence[np.ndarray[Any, Any]]) -> list[Any]:
        return evaluate(
            *self._functions[name], Machine(self._custom_rules, self._symbols), arguments
        )

    def launch(
        self, name: str, arguments: Sequence[np.ndarray[Any, Any]], workgroups: Triple
    ) -> list[Any]:
        machine = Machine(self._custom_rules, self._symbols)
        return gpu.launch(*self._kernels[name], machine, arguments, workgroups)


def evaluate(
    function: mlir.Operation, signature: Signature, machine: Machine, arguments: Sequence[Any]
) -> list[Any]:
    pairs = zip(map(machine.signless, arguments), signature.parameters, strict=True)
    with np.errstate(all="ignore"), function.context:
        results = machine.call(function, [x[()] if p.kind == "scalar" else x for x, p in pairs])
    # A copy, since a result may be a view of an argument or of a constant.
    pairs = zip(results, signature.results, strict=True)
    return [np.array(value, order="C").view(result.dtype) for value, result in pairs]


def lower(module: mlir.Module, **options: Any) -> str:
    return str(module)


def compile(
    module: mlir.Module,
    *,
    custom_rules: Mapping[str, CustomRule] | None = None,
    symbols: Mapping[str, Any] | None = None,
    options: Any = None,
    schedule: Any = None,
) -> Interpreted:
    """`options` and `schedule` are accepted and ignored, since neither changes a result."""
    return Interpreted(mlir.clone(module), custom_rules, symbols)
