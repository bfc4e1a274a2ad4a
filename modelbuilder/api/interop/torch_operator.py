"""A function as a PyTorch operator, which autograd differentiates and tracers record.

There is one custom operator, `modelbuilder::call`, whose first argument names the function. Its
derivatives are functions too, so every higher one follows.
"""

import functools
import uuid
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...backends import protocol
from ...errors import BackendError
from ...ir import dtypes
from .. import boundary
from .splitting import Traced, split
from .torch_tensors import TORCH_DTYPES, as_array, as_tensor, dtype_of

# A graph holds only the name, and may be run at any time, so these last as long as the process.
_recorded: dict[str, "Operator"] = {}


class Pullback(NamedTuple):
    moving: tuple[int, ...]
    results: int  # how many of them it takes the gradients of
    backward: "Operator"
    residuals: Sequence[int]


class Operator:
    """A function on tensors. Of an argument that it writes, it returns a changed copy."""

    def __init__(self, traced: Traced, backend: str, options: dict[str, Any]) -> None:
        self.traced, self.signature = traced, traced.signature
        self.backend, self.options = backend, options
        self.pullback: Pullback | None = None  # if this is a forward function
        self._derivatives: dict[Hashable, Operator] = {}

    @functools.cached_property
    def executable(self) -> protocol.Executable:
        return protocol.compile(self.backend, self.traced.module, self.options)

    @functools.cached_property
    def name(self) -> str:
        # Never that of another process, whose compiled graphs PyTorch may have cached.
        _recorded[name := f"{self.signature.name}#{uuid.uuid4().hex}"] = self
        return name

    def run(self, tensors: Sequence[Any]) -> list[Any]:
        pairs = zip(map(as_array, tensors), self.signature.parameters, strict=True)
        arrays = [x.copy() if parameter.written else x for x, parameter in pairs]
        run = functools.partial(self.executable.run, self.signature.name)
        return list(map(as_tensor, boundary.call(self.signature, run, arrays)))

    def shapes(self, tensors: Sequence[Any]) -> tuple[tuple[int, ...], ...]:
        sizes = boundary.check(self.signature, list(map(blank, tensors)))[1]
        return self.traced.result_shapes(sizes)

    def forward(self, moving: tuple[int, ...], shapes: Any, keeps: bool) -> "Operator":
        """This function with its `pullback`, and if it `keeps` any, with further residuals."""
        if (key := (moving, shapes, keeps)) not in self._derivatives:
            *functions, residuals = split(self.traced, moving, shapes, lambda dtype: keeps)
            forward, backward = (Operator(x, self.backend, self.options) for x in functions)
            forward.pullback = Pullback(moving, len(shapes), backward, residuals)
            self._derivatives[key] = forward
        return self._derivatives[key]

    def alone(self, moving: Sequence[int], shapes: Any) -> Pullback:
        """The pullback that needs no residuals."""
        pullback = self.forward(tuple(moving), shapes, keeps=False).pullback
        assert pullback is not None
        return pullback

    def __call__(self, *tensors: Any) -> list[Any]:
        operator, moving = self, tuple(i for i, x in enumerate(tensors) if x.requires_grad)
        if moving and torch.is_grad_enabled():
            operator = self.forward(moving, self.shapes(tensors), keeps=True)
        if is_recording(tensors) and not is_transforming():
            results = torch.ops.modelbuilder.call(operator.name, tensors)
        else:
            results = _Function.apply(operator, *tensors)
        return list(results[: len(self.signature.results)])


def blank(tensor: Any) -> dtypes.NDArray:
    """An array of the same type, whose memory is never touched."""
    return np.empty(tuple(map(int, tensor.shape)), dtype_of(tensor))


def is_recording(tensors: Sequence[Any]) -> bool:
    """Whether a tracer, a mode or a subclass is to see each operator."""
    return (
        any(type(x) not in (torch.Tensor, torch.nn.Parameter) for x in tensors)
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._is_tracing()
    )


def is_transforming() -> bool:
    """Whether `torch.func`, or forward-mode differentiation, is at work."""
    return (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


def _named(name: str) -> Operator:
    if name not in _recorded:
        message = f"this graph calls the kernel '{name.partition('#')[0]}' of another process"
        raise BackendError(message, fix="Record the graph again in this one.")
    return _recorded[name]


def _inexact(operator: Operator, count: int) -> list[int]:
    results = enumerate(operator.signature.results[:count])
    return [number for number, result in results if dtypes.kind(result.dtype) in "fc"]


def _zeros(context: Any, number: int) -> Any:
    dtype = context.operator.signature.results[number].dtype
    return torch.zeros(context.shapes[number], dtype=TORCH_DTYPES[dtype])


def _save(context: Any, operator: Operator, tensors: Sequence[Any], results: Sequence[Any]) -> None:
    context.operator, context.shapes = operator, tuple(tuple(map(int, x.shape)) for x in results)
    context.moving = [i for i, x in enumerate(tensors) if x.requires_grad]
    residuals = operator.pullback.residuals if operator.pullback else ()
    context.save_for_backward(*tensors, *(results[number] for number in residuals))
    context.set_materialize_grads(False)


def _gradients(context: Any, given: Sequence[Any]) -> list[Any]:
    operator, known = context.operator, context.saved_tensors
    count, pullback = len(operator.signature.parameters), operator.pullback
    # Residuals have gradients of their own in a second derivative.
    if not (
        pullback
        and {*context.moving} <= {*pullback.moving}
        and all(x is None for x in given[pullback.results :])
    ):
        pullback, known = operator.alone(context.moving, context.shapes), known[:count]
    # PyTorch's complex gradients are the conjugates of ours.
    seeds = [
        _zeros(context, i) if given[i] is None else given[i].conj()
        for i in _inexact(operator, pullback.results)
    ]
    found = (x.conj().resolve_conj() for x in pullback.backward(*known, *seeds))
    return list(map(dict(zip(pullback.moving, found, strict=True)).get, range(count)))


class _Function(torch.autograd.Function):  # type: ignore[misc]
    """The operator outside graphs: quicker to call, and with a forward mode."""

    @staticmethod
    def forward(operator: Operator, *tensors: Any) -> Any:
        if is_recording(tensors):
            return tuple(torch.ops.modelbuilder.call(operator.name, tensors))
        return tuple(operator.run(tensors))

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        _save(context, inputs[0], inputs[1:], output)
        context.save_for_forward(*inputs[1:])

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        return None, *_gradients(context, gradients)

    @staticmethod
    def jvp(context: Any, _: None, *tangents: Any) -> Any:
        """The transpose of the backward function, which is linear in the gradients."""
        operator, tensors = context.operator, context.saved_tensors
        moving = {i: x for i, x in enumerate(tangents) if x is not None}
        backward = operator.alone(list(moving), context.shapes).backward
        inexact = _inexact(operator, len(context.shapes))
        seeds = range(len(tensors), len(tensors) + len(inexact))
        transpose = backward.alone(seeds, tuple(tuple(x.shape) for x in moving.values())).backward
        found = transpose(*tensors, *(_zeros(context, i) for i in inexact), *moving.values())
        return tuple(map(dict(zip(inexact, found, strict=True)).get, range(len(context.shapes))))

    @staticmethod
    def vmap(info: Any, axes: Any, operator: Operator, *tensors: Any) -> Any:
        def one(pick: Callable[[Any, int], Any]) -> list[Any]:
            pairs = zip(tensors, axes[1:], strict=True)
            return [x if axis is None else pick(x, axis) for x, axis in pairs]

        examples = (one(functools.partial(torch.select, index=i)) for i in range(info.batch_size))
        results = list(map(torch.stack, zip(*(operator(*x) for x in examples), strict=True)))
        if not info.batch_size:
            blanks = _empty_results(operator, one(lambda x, axis: x.sum(axis, dtype=x.dtype)))
            results = [x.expand(0, *x.shape) for x in blanks]
        return tuple(results), (0,) * len(results)


def _empty_results(operator: Operator, tensors: Sequence[Any]) -> list[Any]:
    pairs = zip(operator.shapes(tensors), operator.signature.results, strict=True)
    return [tensors[0].new_empty(shape, dtype=TORCH_DTYPES[x.dtype]) for shape, x in pairs]


@torch.library.custom_op(  # type: ignore[untyped-decorator]
    "modelbuilder::call", mutates_args=(), schema="(str kernel, Tensor[] arguments) -> Tensor[]"
)
def _call(kernel: str, arguments: Sequence[Any]) -> list[Any]:
    return _named(kernel).run(arguments)


@_call.register_fake  # type: ignore[untyped-decorator]
def _call_without_data(kernel: str, arguments: Sequence[Any]) -> list[Any]:
    return _empty_results(_named(kernel), arguments)


_call.register_autograd(
    lambda context, gradients: (None, _gradients(context, gradients)),
    setup_context=lambda ctx, inputs, output: _save(ctx, _named(inputs[0]), inputs[1], output),
)
