"""Layers, written with NumPy's operators. They work on traced values and on plain arrays.

Features are the last axis, so images are `(batch, height, width, channels)`, and a weight's last
two axes are `(inputs, outputs)`. Layers that round more than once compute 16-bit floats in float32.

operands   what every layer does with its arguments
quantized  weights of 8 and 4 bits
layers     activations, dense layers, norms and embeddings
heads      attention once its heads are split, and its derivative
sequences  attention, and rotary positions
images     convolution and pooling
"""

from .images import avg_pool2d, conv2d, max_pool2d
from .layers import dense, embedding, gelu, layer_norm, relu, rms_norm, sigmoid, silu, softmax
from .quantized import Quantized, dequantize, quantize
from .sequences import attention, rope

__all__ = [
    "Quantized",
    "attention",
    "avg_pool2d",
    "conv2d",
    "dense",
    "dequantize",
    "embedding",
    "gelu",
    "layer_norm",
    "max_pool2d",
    "quantize",
    "relu",
    "rms_norm",
    "rope",
    "sigmoid",
    "silu",
    "softmax",
]
