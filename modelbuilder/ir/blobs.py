"""Large constants. Modules that hold equal ones share one copy, as a `dense_resource`."""

import hashlib
import re
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from ..errors import UnsupportedError
from . import mlir, trace
from .dtypes import NDArray
from .mlir import ir

_SMALLEST = 2**14  # bytes
_ALIGNMENT = 64

# Both are by name, which is a hash. A context keeps alive the bytes of its resources.
_bytes: WeakValueDictionary[str, NDArray] = WeakValueDictionary()
_attributes: WeakKeyDictionary[trace.Trace, dict[str, Any]] = WeakKeyDictionary()


def aligned(count: int) -> NDArray:
    """Zeroed bytes that start on a cache line."""
    raw = np.zeros(count + _ALIGNMENT, np.uint8)
    return np.ndarray(count, np.uint8, raw, -raw.ctypes.data % _ALIGNMENT)


def attribute(bits: NDArray, type_: mlir.Type) -> Any:
    """The value of an `arith.constant` that holds the contiguous array `bits`."""
    data = bits.reshape(-1).view(np.uint8)
    is_shared = trace.is_tracing() and data.size >= _SMALLEST and bits.dtype != np.bool
    if not is_shared or _is_splat(bits):
        return ir.DenseElementsAttr.get(bits, type=type_)
    digest = hashlib.sha256(str(type_).encode())
    digest.update(data.data)
    name, made = f"mb{digest.hexdigest()}", _attributes.setdefault(trace.current(), {})
    if name not in made:
        if (kept := _bytes.get(name)) is None:
            kept = aligned(data.size)
            kept[:], kept.flags.writeable = data, False
            kept = _bytes.setdefault(name, kept)
        made[name] = ir.DenseResourceElementsAttr.get_from_buffer(kept, name, type_, _ALIGNMENT)
    return made[name]


def _is_splat(bits: NDArray) -> bool:
    words = bits.reshape(-1).view(f"u{bits.itemsize}")
    return bool(words[0] == words[-1] and words.min() == words.max())


def name_of(op: mlir.Operation) -> str | None:
    """What tells the constant's contents from all others, if `attribute` made it a resource."""
    value = op.attributes["value"]
    if isinstance(value, ir.DenseElementsAttr):
        return None
    found = re.match(r"dense_resource<(mb[0-9a-f]{64})", str(value))
    return found[1] if found else None


def bytes_of(op: mlir.Operation) -> NDArray:
    """The contents of a constant that is a resource."""
    if (kept := _bytes.get(name_of(op) or "")) is not None:
        return kept
    # It was parsed. The bindings cannot read a resource, but print it after an op with no parent.
    if not (found := re.search(r': "0x[0-9A-F]{8}([0-9A-F]*)"', str(op.clone(False)))):
        raise UnsupportedError("this constant's resource is missing", where=mlir.where(op))
    return np.frombuffer(bytes.fromhex(found[1]), np.uint8)
