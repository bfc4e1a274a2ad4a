"""Calls that have a derivative of their own, in place of that of the ops they expand to.

A mark lies beside the IR and changes nothing in it, so a call costs the same whether or not it is
ever differentiated. The rules are in dsl/derivatives.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from ...errors import Where
from ...ir import dtypes, mlir, structured, trace
from ...ir.dtypes import DType
from ...ir.registers import Reg
from ...ir.walking import RuleTable
from . import operands, selections
from .values import Array, Scalar, Tensor, Value, Vector
from .views import View

Function = TypeVar("Function", bound=Callable[..., Any])
# (gradients of the outputs, outputs, inputs) -> a gradient or None for each input
Backward = Callable[[list[Any], list[Any], list[Any]], Sequence[Any]]

# (gradient, result, *arguments) -> the gradients of the first few arguments
RULES = RuleTable()
# The functions whose results are better computed again than kept for the backward pass.
CHEAP: dict[str, Callable[..., Any]] = {}


class Held(NamedTuple):
    """A traced value as it was at a call, with what MLIR's type does not say."""

    value: mlir.Value
    dtype: DType
    weak: bool

    @staticmethod
    def of(x: Value) -> "Held":
        value = x._tensor() if isinstance(x, Array) else x.value
        return Held(value, x.dtype, operands.is_weak(x))


class Mark(NamedTuple):
    backward: Backward | None  # None stops the gradient
    inputs: Sequence[Held]
    outputs: Sequence[Held]  # which the call made, after its inputs
    where: Where | None = None  # for a user's function, which may use more than its inputs
    again: Callable[[list[Any]], Any] | None = None  # the output from the inputs, if that is cheap


def is_inexact(x: Any) -> bool:
    return isinstance(x, Value) and dtypes.kind(x.dtype) in "fc"


def distinct(x: Any) -> Any:
    """A float or complex `x` as a new MLIR value, whose uses can be told from those of `x`."""
    if isinstance(x, Array):
        copy = structured.tabulate(x._shape, x.dtype, [x._operand()], lambda element: element)
        return Tensor._of(copy, x._shape, x.dtype)._laid_out_like(x)
    if isinstance(x, Vector):
        return Vector(x._reg * 1)
    reg = x._reg
    return Scalar(Reg.complex(reg.real, reg.imag) if reg.kind == "c" else reg * 1, x._weak)


def call(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, whose derivative is the rule for `name`, if there is one."""
    if name not in RULES or not trace.is_tracing():
        return function(*arguments)
    fixed = [operands.as_operand(x) if operands.has_traced(x) else x for x in arguments]
    if not any(map(is_inexact, fixed)):
        return function(*arguments)
    traced = {i: Held.of(x) for i, x in enumerate(fixed) if isinstance(x, Value)}
    fixed = [None if i in traced else _frozen(x) for i, x in enumerate(fixed)]
    result = function(*arguments)
    if not is_inexact(result):
        return result
    is_view = isinstance(result, Array) and result._view != View.whole(result._cell.shape)
    is_new = not is_view and all(result.value != held.value for held in traced.values())
    if not is_new or selections.origin_of(result):  # which would be summed without this call
        result = distinct(result)

    def given(inputs: list[Any]) -> Iterable[Any]:
        return (dict(enumerate(fixed)) | dict(zip(traced, inputs, strict=True))).values()

    def backward(gradients: list[Any], outputs: list[Any], inputs: list[Any]) -> list[Any]:
        found = dict(enumerate(RULES[name](*gradients, *outputs, *given(inputs))))
        return [found.get(i) for i in traced]

    again = (lambda inputs: CHEAP[name](*given(inputs))) if name in CHEAP else None
    mark = Mark(backward, list(traced.values()), [Held.of(result)], again=again)
    trace.current().marks.append(mark)
    return result


def _frozen(x: Any) -> Any:
    """A rule may run long after the trace, when the user has changed a captured array."""
    return np.array(x) if isinstance(x, np.ndarray | list) else x


def marked(name: str) -> Callable[[Function], Function]:
    """Decorates a function to go through `call`. Its rule gets every parameter, in order."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            return call(name, lambda *_: function(*args, **kwargs), *bound.arguments.values())

        return cast(Function, wrapper)

    return decorate
