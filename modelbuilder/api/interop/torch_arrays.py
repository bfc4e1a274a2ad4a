"""Kernels on PyTorch's CPU tensors, which go in and come out by DLPack, with no copy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...errors import TraceError
from ...ir.dtypes import BF16
from ..variant import Variant


def _view(tensor: Any) -> np.ndarray[Any, Any]:
    if tensor.requires_grad and torch.is_grad_enabled():
        fix = "Pass tensor.detach(), or call the kernel inside a torch.autograd.Function."
        raise TraceError("a kernel would cut this tensor off from its gradient", fix=fix)
    is_lazy = tensor.is_conj() or tensor.is_neg()  # its memory does not hold its values
    plain = tensor.detach().resolve_conj().resolve_neg() if is_lazy else tensor.detach()
    try:
        if plain.dtype == torch.bfloat16:  # which NumPy's side of DLPack does not know
            array = np.from_dlpack(plain.view(torch.int16)).view(BF16)
        else:
            array = np.from_dlpack(plain)
    except (BufferError, RuntimeError, ValueError) as error:
        message = f"a kernel cannot take this {tensor.dtype} tensor on {tensor.device}: {error}"
        raise TraceError(message, fix="Pass a dense tensor on the CPU.") from None
    if is_lazy:
        array.flags.writeable = False  # a write would go to the copy
    return array


def _tensor(result: Any) -> Any:
    if not isinstance(result, np.ndarray | np.generic):
        return result
    array = np.asarray(result)
    if array.dtype == BF16:
        return torch.from_dlpack(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_dlpack(array)


def stand_ins(leaves: Sequence[Any]) -> list[Any]:
    return [_view(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]


on_host = stand_ins


def number_type(leaf: Any) -> None:
    return None


def run(variant: Variant, leaves: Sequence[Any], stand_ins: Sequence[Any]) -> list[Any]:
    signature, arguments = variant.signature, variant.arguments(leaves)
    for argument, parameter in zip(arguments, signature.parameters, strict=True):
        if parameter.written and isinstance(argument, torch.Tensor):
            # So that autograd refuses to use a value that it saved before the write.
            torch.autograd.graph.increment_version(argument)
    pairs = zip(variant.run(stand_ins), signature.results, strict=True)
    return [_tensor(x) if result.tied is None else arguments[result.tied] for x, result in pairs]
