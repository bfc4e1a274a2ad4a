"""PyTorch's CPU tensors as NumPy's arrays and back, by DLPack, with no copy."""

from typing import Any

import numpy as np
import torch

from ...errors import TraceError
from ...ir import dtypes
from ...ir.dtypes import BF16, DType, NDArray

TORCH_DTYPES: dict[DType, Any] = {dtype: getattr(torch, dtype.name) for dtype in dtypes.ALL}
_NUMPY_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}


def dtype_of(tensor: Any) -> DType:
    is_dense = tensor.device.type == "cpu" and tensor.layout == torch.strided
    if not is_dense or tensor.is_nested or tensor.dtype not in _NUMPY_DTYPES:
        message = f"a kernel cannot take this {tensor.dtype} tensor on {tensor.device}"
        raise TraceError(message, fix="Pass a dense tensor on the CPU.")
    return _NUMPY_DTYPES[tensor.dtype]


def as_array(tensor: Any) -> NDArray:
    dtype = dtype_of(tensor)
    is_lazy = tensor.is_conj() or tensor.is_neg()  # its memory does not hold its values
    plain = tensor.detach().resolve_conj().resolve_neg() if is_lazy else tensor.detach()
    if dtype == BF16:  # which NumPy's side of DLPack does not know
        array = np.from_dlpack(plain.view(torch.int16)).view(BF16)
    else:
        array = np.from_dlpack(plain)
    if is_lazy:
        array.flags.writeable = False  # a write would go to the copy
    return array


def as_tensor(result: Any) -> Any:
    array = np.asarray(result)
    if array.dtype == BF16:
        return torch.from_dlpack(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_dlpack(array)
