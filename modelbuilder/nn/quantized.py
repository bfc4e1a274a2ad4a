"""Weights of 8 and 4 bits: integer codes, with a scale for each block of an output's inputs."""

import operator
from typing import Any, NamedTuple

import numpy as np

from ..dsl.core.values import Value, describe
from ..errors import DomainError, ShapeError, TraceError
from ..ir import dtypes
from ..ir.dtypes import BF16, F32, I8, I32
from .operands import arange, array_of, widened_floats

_BLOCK = 32
_HALF = _BLOCK // 2
_SMALLEST_NORMAL = 2.0**-126
_CHUNK = 2**17  # weights that NumPy quantizes at a time, so that its temporaries stay small


class Quantized(NamedTuple):
    """What `quantize` makes. It is a tuple of arrays, so a kernel takes it as an argument."""

    # int8 of (outputs, blocks, 32). With 4 bits the last size is 16: a byte's low half is the code
    # at its own place plus 8, and its high half is the same for 16 places on.
    codes: Any
    scales: Any  # bfloat16 of (outputs, blocks, 1)
    rows: Any  # empty, of (inputs, 0): the last block may be padded

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.shape[0], self.codes.shape[0]

    @property
    def nbytes(self) -> int:
        return int(self.codes.nbytes + self.scales.nbytes)


def _in_whole_blocks(x: Any) -> Any:
    missing = -operator.index(x.shape[-1]) % _BLOCK
    return np.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, missing)]) if missing else x


def _encoded(rows: Any, bits: int) -> tuple[Any, Any]:
    rows = _in_whole_blocks(rows.astype(F32, order="C"))
    blocks = rows.reshape(rows.shape[0], rows.shape[1] // _BLOCK, _BLOCK)
    if bits == 8:
        return _rounded(blocks, abs(blocks).max(-1, keepdims=True), 127)
    low, high = -blocks.min(-1, keepdims=True), blocks.max(-1, keepdims=True)
    # The code -8 has no opposite, so the scale's sign gives it to the longer side.
    span = np.maximum(np.maximum(low, high), np.minimum(low, high) * (8 / 7.5))
    codes, scales = _rounded(np.where(high > low, -blocks, blocks), span, 8)
    codes = np.minimum(codes, 7) + 8
    return codes[..., :_HALF] | codes[..., _HALF:] << 4, np.where(high > low, -scales, scales)


def _rounded(blocks: Any, span: Any, steps: int) -> tuple[Any, Any]:
    """Codes and scales. So many steps cover `span`, even after their length has been rounded."""
    step = np.maximum(span * (256 / 255 / steps), _SMALLEST_NORMAL).astype(BF16)
    codes = np.rint(np.divide(blocks, step, dtype=F32)).astype(I8)
    return codes, np.minimum(step, span, dtype=BF16)  # 0 for zeros: subnormals would be slow


def quantize(w: Any, bits: int = 8) -> Quantized:
    """The matrix `w`, of `(inputs, outputs)`, in 8 or 4 bits for `dense`.

    Each block of 32 inputs of one output shares a 16-bit scale. A weight moves by at most 1/252
    (8 bits) or 1/14 (4 bits) of the largest magnitude in its block, plus 1e-38. A block that holds
    NaN, or a magnitude over 3e38, may become NaN or infinite.

    >>> w = mb.nn.quantize(np.ones((64, 3)), bits=4)
    >>> w.nbytes, mb.nn.dense(np.ones(64), w, activation=None).round()
    (108, array([64., 64., 64.]))
    """
    w = array_of(w)
    if (bits := operator.index(bits)) not in (4, 8):
        raise DomainError(f"cannot quantize to {bits} bits", fix="Choose 8 or 4.")
    if w.ndim != 2:
        raise ShapeError(f"cannot quantize {describe(w)}", fix="Pass (inputs, outputs).")
    if dtypes.kind(w.dtype) == "c":
        raise TraceError(f"cannot quantize {describe(w)}", fix="Pass real numbers.")
    rows = np.empty((w.shape[0], 0), I8)
    if isinstance(w, Value):
        return Quantized(*_encoded(w.T, bits), rows)
    with np.errstate(invalid="ignore", over="ignore"):
        parts = [_encoded(part, bits) for part in np.array_split(w.T, w.size // _CHUNK + 1)]
    codes, scales = map(np.concatenate, zip(*parts, strict=True))
    return Quantized(codes, scales, rows)


def _decoded(w: Quantized) -> Any:
    """The weights in float32, with their padding. A product computes them as it goes."""
    codes, scales, (outputs, blocks, size) = w.codes, w.scales, w.codes.shape
    if size == _HALF:
        shifts = 4 * arange(2, I32)[:, None]
        codes, scales = (codes[:, :, None] >> shifts & 15) - 8, scales[:, :, None]
    return np.multiply(codes, scales, dtype=F32).reshape(outputs, blocks * _BLOCK).T


def dequantize(w: Quantized) -> Any:
    """The float32 matrix that `w` stands for.

    >>> mb.nn.dequantize(mb.nn.quantize(np.array([[0.3], [-8.0]]), bits=4)).round()
    array([[ 0.],
           [-8.]], dtype=float32)
    """
    if not isinstance(w, Quantized):
        raise TraceError(f"cannot dequantize {describe(w)}", fix="Pass what `quantize` returned.")
    return _decoded(w)[: w.shape[0]]


def product(x: Any, w: Quantized) -> Any:
    """`x @ dequantize(w)`, in the dtype of `x`."""
    problem = f"cannot multiply {describe(array_of(x))} by quantized weights of {list(w.shape)}"
    x, dtype = widened_floats(x)
    if not x.ndim or operator.index(x.shape[-1]) != w.shape[0]:
        raise ShapeError(problem)
    return (_in_whole_blocks(x) @ _decoded(w)).astype(dtype, copy=False)
