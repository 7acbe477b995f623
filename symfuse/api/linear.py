"""The two halves of a sequence-parallel block as `nn.Module`s."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from symfuse.api.adapters import refuse_adapters
from symfuse.api.context import Context
from symfuse.api.matmul import all_gather_matmul, matmul_reduce_scatter
from symfuse.fused.matmul.request import GEMM_DTYPES
from symfuse.fused.rows import FLOATS
from symfuse.runtime.calls import check_tensor
from symfuse.runtime.sizes import shard_range


class ParallelLinear(nn.Module):
    _SPLIT: int
    """The dimension of a whole layer's weight that the ranks divide."""

    weight_scale: Tensor | None

    def __init__(
        self,
        weight: Tensor,
        ctx: Context,
        *,
        bias: Tensor | None = None,
        weight_scale: Tensor | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(ctx, Context):
            raise TypeError(f"ctx must be a symfuse.Context, got {type(ctx).__name__}")
        check_tensor("weight", weight, ctx.device, dtypes=GEMM_DTYPES)
        if weight.dim() != 2:
            raise ValueError(f"weight must be [N, K], got shape {list(weight.shape)}")
        if bias is not None:
            check_tensor("bias", bias, ctx.device, shape=weight.shape[:1])
        trainable = weight_scale is None
        self.ctx = ctx
        self.weight = _parameter(weight, trainable)
        self.bias = None if bias is None else _parameter(bias, trainable)
        self.register_buffer("weight_scale", weight_scale)
        self.register_load_state_dict_pre_hook(ParallelLinear._take_own_shards)

    @classmethod
    def from_linear(cls, linear: nn.Linear, ctx: Context) -> Self:
        """Make a layer from a copy of this rank's `shard_range` of a whole one.

        A column-parallel layer divides the output features, and a row-parallel one the inputs.

        Args:
            linear: The whole layer, which may be on any device.
            ctx: The context.

        Raises:
            TypeError: The layer has a LoRA or another adapter, which must be merged first.
        """
        refuse_adapters("the layer", linear)
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"from_linear takes an nn.Linear, got {type(linear).__name__}")

        def shard(whole: Tensor) -> nn.Parameter:
            part = whole.detach()
            if whole.dim() > cls._SPLIT:  # A row-parallel layer's bias stays whole.
                start, stop = shard_range(whole.shape[cls._SPLIT], ctx.world_size, ctx.rank)
                part = part.narrow(cls._SPLIT, start, stop - start)
            part = part.to(ctx.device, copy=True, memory_format=torch.contiguous_format)
            return nn.Parameter(part, whole.requires_grad)

        bias = None if linear.bias is None else shard(linear.bias)
        return cls(shard(linear.weight), ctx, bias=bias)

    def _take_own_shards(self, state: dict[str, Any], prefix: str, *_: object) -> None:
        """Let `load_state_dict` take the DTensors of `sharded_state_dict` too."""
        for name in ("weight", "bias", "weight_scale"):
            given: Any = state.get(prefix + name)
            if not hasattr(given, "to_local") or hasattr(getattr(self, name), "to_local"):
                continue
            if not self._fits(given.device_mesh, *given.placements):
                raise ValueError(
                    f"{prefix}{name} has {given.placements} on {given.device_mesh}, but the layer "
                    f"divides dimension {self._SPLIT} among its own {self.ctx.world_size} ranks: "
                    "load the checkpoint into the dict that symfuse.sharded_state_dict gives"
                )
            state[prefix + name] = given.to_local()

    def _fits(self, mesh: Any, placement: Any, *more: Any) -> bool:
        ours = mesh.size() == self.ctx.world_size and mesh.get_local_rank(0) == self.ctx.rank
        return not more and (placement.is_replicate() or (ours and placement.is_shard(self._SPLIT)))

    def _multiply(self, gemm: Callable[..., Any], x: Tensor, options: dict[str, Any]) -> Any:
        weight, bias, scale, device = (
            self.weight,
            self.bias,
            self.weight_scale,
            self.ctx.device.type,
        )
        if scale is None and torch.is_autocast_enabled(device):
            dtype = torch.get_autocast_dtype(device)
            x, weight, bias = _cast(x, dtype), _cast(weight, dtype), _cast(bias, dtype)
        return gemm(x, weight, self.ctx, bias=bias, weight_scale=scale, **options)

    def extra_repr(self) -> str:
        return f"weight={list(self.weight.shape)}, bias={self.bias is not None}, {self.ctx}"


def _parameter(tensor: Tensor, trainable: bool) -> nn.Parameter:
    return tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, trainable)


def _cast(x: Any, dtype: torch.dtype) -> Any:
    """As autocast does for `nn.Linear`. Anything else is for the GEMM to refuse."""
    return x.to(dtype) if isinstance(x, Tensor) and x.dtype in FLOATS else x


class ColumnParallelLinear(ParallelLinear):
    """`all_gather_matmul` as an `nn.Module`. Calling it is collective.

    It goes from this rank's rows to all rows of its own output features. It holds `weight` and
    `bias` as parameters, and `weight_scale` as a buffer. Under autocast it casts as `nn.Linear`
    does. An fp8 layer is frozen, and is not cast. For checkpoints, use `sharded_state_dict`.

    Args:
        weight: This rank's `[own features, in features]`.
        ctx: The context.
        bias: This rank's `[own features]`.
        weight_scale: The scales of an fp8 `weight`.
    """

    _SPLIT = 0

    def forward(self, x: Tensor, **options: Any) -> Any:
        """Run the layer. `options` go to `all_gather_matmul`, such as `sizes` and `x_scales`."""
        return self._multiply(all_gather_matmul, x, options)


class RowParallelLinear(ParallelLinear):
    """`matmul_reduce_scatter` as an `nn.Module`. Calling it is collective.

    It goes from all rows of this rank's input features to its own rows. Parameters, autocast and
    checkpoints are as for `ColumnParallelLinear`.

    Args:
        weight: This rank's `[out features, own features]`.
        ctx: The context.
        bias: `[out features]`, the same on all ranks.
        weight_scale: The scales of an fp8 `weight`.
    """

    _SPLIT = 1

    def forward(self, x: Tensor, **options: Any) -> Any:
        """Run the layer. `options` go to `matmul_reduce_scatter`, such as `norm_weight`."""
        return self._multiply(matmul_reduce_scatter, x, options)
