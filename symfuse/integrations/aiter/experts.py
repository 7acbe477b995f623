"""Shared experts under data parallelism."""

import enum
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from symfuse.fused.gemm import BLOCK
from symfuse.fused.moe.experts import Experts
from symfuse.fused.moe.layers import Tensors
from symfuse.fused.moe.shared import SharedExpert
from symfuse.fused.quant.formats import BYTE_ELEMENTS
from symfuse.fused.rows import FLOATS
from symfuse.runtime.calls import check_tensor
from symfuse.runtime.calls.alone import run_alone
from symfuse.runtime.sizes import ceil_div, shard_range


class QuantType(enum.IntEnum):
    """The format of the weights of `fused_moe_dp_share_expert`.

    `per_Tensor` and `per_Token` take fp8 or int8 weights, and `per_1x128` and `per_128x128` take
    fp8. `per_1x32` takes MXFP4 with row-major scales, and leaves the activations unquantised.
    """

    No = 0
    per_Tensor = 1  # noqa: N815
    per_Token = 2  # noqa: N815
    per_1x32 = 3
    per_1x128 = 4
    per_128x128 = 5


class ActivationType(enum.IntEnum):
    """The activation of `fused_moe_dp_share_expert`. `Gelu` is the one with erf."""

    Silu = 0
    Gelu = 1


def get_dp_shared_expert_token_range(token_num: int, dp_size: int, rank: int) -> tuple[int, int]:
    """Return the tokens `(start, stop)` that a rank computes, as `symfuse.shard_range` does."""
    return shard_range(token_num, dp_size, rank)


def _unshuffled(name: str, weight: Tensor) -> Tensor:
    """AITER's shuffle stores tiles of 16 rows by 16 bytes, one after another."""
    count, rows, width = weight.shape
    run = 16 // weight.itemsize
    if rows % 16 or width % run:
        raise ValueError(
            f"{name} is shuffled, but has no whole tiles: {list(weight.shape)}. "
            "If it is not shuffled, pass is_shuffled=False"
        )
    tiles = weight.reshape(count, rows // 16, width // run, 16, run)
    return tiles.transpose(2, 3).reshape(weight.shape)


def _scale_shape(weight: Tensor, quant_type: QuantType) -> Sequence[int]:
    count, rows, width = weight.shape
    shapes = {
        QuantType.per_Tensor: (count,),
        QuantType.per_Token: (count, rows, 1),
        QuantType.per_1x32: (count, rows, ceil_div(2 * width, 32)),
    }
    return shapes.get(quant_type, (count, ceil_div(rows, BLOCK), ceil_div(width, BLOCK)))


def _layer(
    name: str, weight: Tensor, scale: Tensor | None, quant_type: QuantType, shuffled: bool | None
) -> tuple[Tensor, Tensor | None]:
    """A weight and its scale as `Experts` takes them."""
    check_tensor(name, weight, None)
    is_fp4 = quant_type == QuantType.per_1x32
    if shuffled is None:
        shuffled = getattr(weight, "is_shuffled", False)
    if weight.dtype == torch.float4_e2m1fn_x2:
        weight = weight.view(torch.uint8)
    dtypes = FLOATS if quant_type == QuantType.No else [torch.uint8] if is_fp4 else [*BYTE_ELEMENTS]
    if weight.dim() != 3 or weight.dtype not in dtypes:
        raise ValueError(
            f"with QuantType.{quant_type.name}, {name} must be [E, N, K] of "
            f"{' or '.join(map(str, dtypes))}, got {list(weight.shape)} of {weight.dtype}"
        )
    if shuffled and is_fp4:
        raise ValueError(f"{name} is shuffled fp4, whose scales may be too: pass both unshuffled")
    if scale is not None and quant_type != QuantType.No:
        shape = _scale_shape(weight, quant_type)
        if scale.numel() != math.prod(shape):
            raise ValueError(
                f"with QuantType.{quant_type.name}, {name}_scale must be {list(shape)}, "
                f"got {list(scale.shape)}"
            )
        scale = scale.reshape(shape)
    return _unshuffled(name, weight) if shuffled else weight, scale


class _RankOfSharedExpert(SharedExpert):
    """One rank's part with no context, into an `out` whose type may differ from that of `x`."""

    rank: int
    world_size: int

    @property
    def dtype(self) -> torch.dtype:
        assert self.out is not None
        return self.out.dtype

    @property
    def rows(self) -> slice:
        return slice(*shard_range(len(self.x), self.world_size, self.rank))


def fused_moe_dp_share_expert(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    expert_mask: Tensor | None = None,
    activation: ActivationType = ActivationType.Silu,
    quant_type: QuantType = QuantType.No,
    doweight_stage1: bool = False,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    a1_scale: Tensor | None = None,
    a2_scale: Tensor | None = None,
    block_size_M: int | None = None,
    num_local_tokens: Tensor | None = None,
    moe_sorting_dispatch_policy: int = 0,
    dtype: torch.dtype | None = None,
    dp_size: int = 1,
    dp_rank: int = 0,
    moe_buf: Tensor | None = None,
    *,
    is_shuffled: bool | None = None,
) -> Tensor:
    """Run all experts on this rank's tokens, and add their sum into those rows of `moe_buf`.

    It needs no context, and meets no peer. `block_size_M` and `moe_sorting_dispatch_policy` are
    ignored. `doweight_stage1` has no effect, since every expert's weight is 1.

    Args:
        hidden_states: `[M, D]`, the tokens of all ranks.
        w1: The first GEMM's weights, as for `symfuse.Experts`.
        w2: The second GEMM's.
        activation: The activation.
        quant_type: The weights' format.
        w1_scale: The scales of a quantised `w1`.
        w2_scale: The scales of a quantised `w2`.
        a1_scale: Smoothing factors `[E, 1, D]`. If `hidden_states` is fp8 or int8, its scales.
        a2_scale: Smoothing factors `[E, 1, I]`.
        dtype: The result's dtype, by default that of `moe_buf` or else of `hidden_states`.
        dp_size: The number of ranks that divide the tokens.
        dp_rank: This rank.
        moe_buf: `[M, D]`, by default zeros.
        is_shuffled: Whether the weights are in AITER's shuffled layout. By default each weight's
            attribute of this name says so. **`nn.Parameter`, `to` and `detach` lose that
            attribute**, and such weights give wrong results unless you pass True. Shuffled weights
            are copied back to row-major in every call, so plain ones are faster.

    Returns:
        `moe_buf`.

    Raises:
        ValueError: The call has `expert_mask`, `num_local_tokens`, a static activation scale or
            shuffled MXFP4, none of which is supported.
    """
    x, quant_type = hidden_states, QuantType(int(quant_type))
    for name, given in (("expert_mask", expert_mask), ("num_local_tokens", num_local_tokens)):
        if given is not None:
            raise ValueError(f"{name} is not supported: all experts run on all tokens. Pass None")
    check_tensor("hidden_states", x, None, dtypes=(*FLOATS, *BYTE_ELEMENTS))
    x_scales, smooth = (None, a1_scale) if x.dtype in FLOATS else (a1_scale, None)
    for name, factors in (("a1_scale", smooth), ("a2_scale", a2_scale)):
        if factors is not None and factors.dim() != 3:
            raise ValueError(
                f"{name} must be smoothing factors [E, 1, width], got {list(factors.shape)}: "
                "activations are quantised dynamically, and take no static scale"
            )
    up = Tensors(*_layer("w1", w1, w1_scale, quant_type, is_shuffled), smooth, None, None)
    down = Tensors(*_layer("w2", w2, w2_scale, quant_type, is_shuffled), a2_scale, None, None)
    # AITER's block scales cover the joined gate and up.
    experts = Experts._of(up, down, ActivationType(int(activation)).name.lower(), apart=False)
    if x.dim() != 2 or x.shape[1] != experts.hidden:
        raise ValueError(f"hidden_states must be [M, {experts.hidden}], got {list(x.shape)}")
    dtype = dtype or (x if moe_buf is None else moe_buf).dtype
    if dtype not in FLOATS:
        raise TypeError(f"the result's dtype must be {' or '.join(map(str, FLOATS))}, got {dtype}")
    out = torch.zeros(x.shape, dtype=dtype, device=x.device) if moe_buf is None else moe_buf
    check_tensor("moe_buf", out, x.device, dtypes=[dtype], shape=x.shape)
    tensors: dict[str, Any] = {"x": x, "x_scales": x_scales, "out": out, "addend": out}
    return run_alone(
        _RankOfSharedExpert, **tensors, experts=experts, rank=dp_rank, world_size=dp_size
    )
