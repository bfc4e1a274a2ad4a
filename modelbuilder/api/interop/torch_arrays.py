"""Kernels on PyTorch's tensors: called directly, unless PyTorch has to know of the call."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch.utils import _pytree

from ...errors import UnsupportedError
from ...ir import dtypes
from .. import boundary
from ..variant import Variant
from .splitting import Traced
from .torch_operator import Operator, blank, is_recording, is_transforming
from .torch_tensors import TORCH_DTYPES, as_array, as_tensor

_PROXY_MODE = torch._C._TorchDispatchModeKey.PROXY  # of make_fx, and all that is built on it
_operators: WeakKeyDictionary[Variant, Operator] = WeakKeyDictionary()


def _tensors(leaves: Sequence[Any]) -> list[Any]:
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def on_host(leaves: Sequence[Any]) -> list[Any]:
    return [as_array(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]


def stand_ins(leaves: Sequence[Any]) -> list[Any]:
    if is_transforming() or is_recording(_tensors(leaves)):
        return [blank(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
    return on_host(leaves)


def number_type(leaf: Any) -> None:
    return None


def is_followed(tensor: Any) -> bool:
    is_traced = torch._C._is_tracing() or torch._C._get_dispatch_mode(_PROXY_MODE) is not None
    return tensor.requires_grad or is_traced or is_transforming()


def run(variant: Variant, leaves: Sequence[Any], stand_ins: Sequence[Any]) -> list[Any]:
    signature, arguments = variant.signature, variant.arguments(leaves)
    tensors = _tensors(arguments)
    has_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    if has_gradient or is_transforming() or is_recording(tensors):
        return _run_as_operator(variant, arguments, variant.arguments(stand_ins))
    for argument, parameter in zip(arguments, signature.parameters, strict=True):
        if parameter.written and isinstance(argument, torch.Tensor):
            # So that autograd refuses to use a value that it saved before the write.
            torch.autograd.graph.increment_version(argument)
    pairs = zip(variant.run(stand_ins), signature.results, strict=True)
    return [
        arguments[result.tied]
        if result.tied is not None
        else as_tensor(x)
        if isinstance(x, np.ndarray | np.generic)
        else x
        for x, result in pairs
    ]


def _base_of(tensor: Any) -> int:
    return id(tensor if tensor._base is None else tensor._base)


def _run_as_operator(variant: Variant, arguments: Sequence[Any], stand_ins: Any) -> list[Any]:
    signature, tensors = variant.signature, []
    variant.require_no_generators("differentiated or recorded by PyTorch")
    signature.require_known_shapes("PyTorch's autograd, or its tracer,")
    bases = list(map(_base_of, _tensors(arguments)))
    checked = boundary.check(signature, stand_ins)[0]
    for x, array, parameter in zip(arguments, checked, signature.parameters, strict=True):
        is_tensor = isinstance(x, torch.Tensor)
        if parameter.written and not (is_tensor and bases.count(_base_of(x)) == 1):
            message = f"PyTorch can follow a write to {parameter.name} only if it is a tensor"
            raise UnsupportedError(f"{message} that shares no memory with another argument")
        if not is_tensor:
            wide = array.astype(dtypes.widened(parameter.dtype), order="C")
            x = torch.tensor(wide, dtype=TORCH_DTYPES[parameter.dtype])
        tensors.append(x.clone() if parameter.written else x)  # autograd saves what it was
    if variant not in _operators:
        _operators[variant] = Operator(Traced.of(variant.program), variant.backend, variant.options)
    pairs = zip(_operators[variant](*tensors), signature.results, strict=True)
    return [x if result.tied is None else arguments[result.tied].copy_(x) for x, result in pairs]


def for_dynamo(kernel: Any) -> Callable[..., Any]:
    """A function that `torch.compile` puts in its graph, and then runs on tensors with no data."""
    kernel.__call__ = torch.compiler.disable(kernel.__call__)  # for a call between two graphs

    def call(*args: Any, **kwargs: Any) -> Any:
        for symbolic, plain in ((torch.SymInt, int), (torch.SymFloat, float)):
            args, kwargs = _pytree.tree_map_only(symbolic, plain, (args, kwargs))
        return kernel(*args, **kwargs)

    general: Any = torch._dynamo.nonstrict_trace(call)  # takes and returns any container
    exportable: Any = torch.compiler.allow_in_graph(call)
    for function in (general, exportable):  # Dynamo tells one kernel from another by the code
        function.__code__ = function.__code__.replace()
    return lambda *args, **kwargs: (exportable if torch.compiler.is_exporting() else general)(
        *args, **kwargs
    )
