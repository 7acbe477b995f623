"""Quantisation, alone and fused with a gather."""

from collections.abc import Sequence

from torch import Tensor

from symfuse.api.context import Context
from symfuse.api.run import run
from symfuse.fused.planes import OutLike
from symfuse.fused.quant.all_gather import AllGatherQuant
from symfuse.fused.quant.formats import QuantLike
from symfuse.fused.quant.local import Dequantize, Quantize
from symfuse.runtime.torch_private import never_compiled


@never_compiled
def quantize(x: Tensor, quant: QuantLike) -> tuple[Tensor, Tensor]:
    """Quantise `x` along its last dimension, and return `(values, scales)`."""
    return run(Quantize, None, x=x, quant=quant)


@never_compiled
def dequantize(values: Tensor, scales: Tensor, quant: QuantLike) -> Tensor:
    """The float32 tensor that `values` and `scales` stand for."""
    return run(Dequantize, None, values=values, scales=scales, quant=quant)


@never_compiled
def all_gather_quant(
    x: Tensor,
    ctx: Context,
    *,
    quant: QuantLike,
    sizes: Sequence[int] | None = None,
    out: OutLike = None,
    algorithm: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`quantize(all_gather(x, ctx, sizes=sizes), quant)`, with only quantised rows on the links."""
    return run(AllGatherQuant, ctx, x=x, quant=quant, sizes=sizes, out=out, algorithm=algorithm)
