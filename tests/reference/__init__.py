"""Plain PyTorch references, written from the specification. They share no code with symfuse.

Everything here takes and returns CPU tensors.
"""

from tests.reference.collectives import all_to_all, quantized_reduce, reduce, shard_sizes
from tests.reference.norm import rmsnorm, rmsnorm_float64
from tests.reference.quant import Format, dequantize, quantize

__all__ = [
    "Format",
    "all_to_all",
    "dequantize",
    "quantize",
    "quantized_reduce",
    "reduce",
    "rmsnorm",
    "rmsnorm_float64",
    "shard_sizes",
]
