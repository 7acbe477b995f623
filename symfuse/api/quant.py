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
    """Quantise `x` along its last dimension, on this rank alone.

    The fused norms and `all_gather_quant` take the same formats, and give the same bits. Values are
    `x / step`, divided in IEEE fp32, rounded to nearest even and saturated. A group of elements
    shares a step. A row's last group may be short, and `amax` is a group's largest magnitude.

    | Format | Values | Group | Scales | Step |
    |---|---|---|---|---|
    | `fp8_per_token` | e4m3 | a row | fp32 | `max(amax / 448, 1 / (448 * 512))` |
    | `fp8_per_group` | e4m3 | 128 | fp32 | the same |
    | `fp8_static` | e4m3 | all of `x` | fp32 `[1]` | `Quant.scale` |
    | `int8_per_token` | int8, within ±127 | a row | fp32 | `max(amax / 127, 2**-96)` |
    | `mxfp8` | e4m3fn | 32 | e8m0 | `amax / 448`, rounded up to a power of two |
    | `mxfp4` | e2m1 | 32 | e8m0 | `amax / 6`, rounded up to a power of two |
    | `nvfp4` | e2m1 | 16 | e4m3fn, `g * (amax / 6)` | `scale / g`, where `g` is `Quant.scale` |

    e4m3 is the device's own: e4m3fnuz on gfx942, where 240 takes the place of 448, and otherwise
    e4m3fn. An e8m0 step is at least `2**-127`. A group that holds inf or NaN dequantises to
    non-finite values throughout, except that `fp8_static` saturates inf and keeps NaN.

    Args:
        x: `[..., K]` in bf16, fp16 or fp32, with `K` from 1 to 32768. e2m1 needs an even `K`.
        quant: A format's name, or a `Quant` that also has options.

    Returns:
        `(values, scales)`. The values have the shape of `x`, but e2m1 is packed in uint8
        `[..., K / 2]`, with the even element in the low four bits. The scales are
        `[..., groups in a row]`, unless `Quant` names another layout.

    Raises:
        UnsupportedDeviceError: The format is `fp8_*` and the GPU is sm_80, which has no e4m3 of its
            own. `Quant.dtype` can name one.
    """
    return run(Quantize, None, x=x, quant=quant)


@never_compiled
def dequantize(values: Tensor, scales: Tensor, quant: QuantLike) -> Tensor:
    """Return the fp32 tensor that quantised values stand for, on this rank alone.

    Args:
        values: The values, as `quantize` or a fused operation returns them.
        scales: Their scales.
        quant: The format and the options with which they were quantised.
    """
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
    """Quantise this rank's rows, and gather those of all ranks. Collective.

    The result is that of `quantize(all_gather(x, ctx, sizes=sizes), quant)`, but only quantised
    rows travel.

    Args:
        x: `[own rows, ..., hidden]` in bf16, fp16 or fp32. `hidden` is at most 32768.
        ctx: The context.
        quant: Any format of `quantize`. A layout of the scales applies to the gathered result.
        sizes: Each rank's size along dimension 0. Unequal shards need them.
        out: A pair `(values, scales)` for the result. If all of it is on the heap, the peers can
            write straight into it.
        algorithm: `"direct"` or `"streamed"`. By default symfuse chooses.

    Returns:
        `(values, scales)`, with all ranks' rows in rank order.
    """
    return run(AllGatherQuant, ctx, x=x, quant=quant, sizes=sizes, out=out, algorithm=algorithm)
