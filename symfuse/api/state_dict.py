"""A state dict in which the parallel layers' tensors say what part of the whole they are."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from symfuse.api.collectives import all_gather
from symfuse.api.context import Context
from symfuse.api.linear import ParallelLinear
from symfuse.fused.gemm import BLOCK
from symfuse.runtime.launch.buffers import row_major
from symfuse.runtime.sizes import shard_range

_Layers = dict[str, ParallelLinear]
_Shape = list[int]
_Split = tuple[Tensor, int | None, _Shape]
"""A rank's tensor, the dimension that the ranks divide if they do, and the whole's shape."""


def sharded_state_dict(model: nn.Module) -> dict[str, Any]:
    """Return `model.state_dict()`, with DTensors for symfuse's parallel layers. Collective.

    Give this dict to `torch.distributed.checkpoint`, and never the model's own. That one holds this
    rank's shards as plain tensors, which PyTorch takes for replicas: it would save one rank's, and
    load it on all.

    With this dict the checkpoint holds whole weights. They load at any world size, and into a model
    of `nn.Linear`s too. The DTensors share the layers' memory, and `load_state_dict` takes them.

    | Tensor | `ColumnParallelLinear` | `RowParallelLinear` |
    |---|---|---|
    | `weight` | `Shard(0)` | `Shard(1)` |
    | `bias` | `Shard(0)` | `Replicate()` |
    | `weight_scale`, one for the tensor | `Replicate()` | `Replicate()` |
    | `weight_scale`, one for each row | `Shard(0)` | `Replicate()` |
    | `weight_scale`, one for each block | `Shard(0)` | `Shard(1)` |

    Args:
        model: A module that has such layers, or is one.

    Raises:
        ValueError: A DTensor cannot describe a layer: its shards do not follow `shard_range` or cut
            through a block of scales, or its replicated scales differ between ranks.
        TypeError: FSDP or a parametrization has taken over a layer's weight.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    by_context: dict[Context, _Layers] = {}
    for name, module in model.named_modules():
        if isinstance(module, ParallelLinear):
            by_context.setdefault(module.ctx, {})[name or type(module).__name__] = module
    sharded: dict[int, Tensor] = {}
    for ctx, layers in by_context.items():
        sharded |= _as_dtensors(ctx, layers)
    # Wrappers rename keys, so tensors are known by their identity.
    state = model.state_dict(keep_vars=True)
    for key, value in state.items():
        if isinstance(value, Tensor):
            state[key] = sharded.get(id(value), value.detach())
    return state


def _as_dtensors(ctx: Context, layers: _Layers) -> dict[int, Tensor]:
    """By the `id` of the layers' tensors."""
    from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard  # It is slow.

    with ctx._executor.refusing("sharded_state_dict"):
        for name, layer in layers.items():
            weight = dict(layer.named_parameters(recurse=False)).get("weight")
            if weight is None or isinstance(weight, DTensor):
                raise TypeError(
                    f"FSDP or a parametrization has taken over {name}'s weight, so "
                    "sharded_state_dict cannot tell which part of the whole it is: "
                    "keep the parallel layers out of it, or save each rank's own state_dict()"
                )
    own = [[*layer.weight.shape, *_scale_shape(layer)] for layer in layers.values()]
    shapes = _gathered(torch.tensor(own, device=ctx.device), ctx).transpose(0, 1).tolist()
    mesh = DeviceMesh.from_group(ctx.group, ctx.device.type)
    return {
        id(x): DTensor.from_local(
            x.detach(),
            mesh,
            [Replicate() if dim is None else Shard(dim)],
            shape=torch.Size(whole),
            stride=row_major(whole),
        )
        for (name, layer), by_rank in zip(layers.items(), shapes, strict=True)
        for x, dim, whole in _splits(name, layer, by_rank)
    }


def _gathered(x: Tensor, ctx: Context) -> Tensor:
    gathered = all_gather(x[None], ctx).cpu()
    ctx.raise_if_failed()
    return gathered


def _scale_shape(layer: ParallelLinear) -> _Shape:
    scale = layer.weight_scale
    return list(scale.shape) if scale is not None and scale.dim() == 2 else [-1, -1]


def _splits(name: str, layer: ParallelLinear, by_rank: list[_Shape]) -> Iterator[_Split]:
    """`by_rank` has each rank's shape of the weight, and then of its scales."""
    weights, scales, dim = [s[:2] for s in by_rank], [s[2:] for s in by_rank], layer._SPLIT
    whole = _whole(f"{name}.weight", weights, dim)
    yield layer.weight, dim, whole
    if layer.bias is not None:
        yield layer.bias, None if dim else 0, whole[:1]
    if (scale := layer.weight_scale) is None:
        return
    per_row = scales == [[rows, 1] for rows, _ in weights]
    if scale.dim() < 2 or (per_row and dim):
        copies = _gathered(scale.detach(), layer.ctx)
        if not (copies == copies[0]).all():
            raise ValueError(
                f"{name}.weight_scale differs between ranks, so their shards are not parts of one "
                "weight: quantise the whole weight before dividing it"
            )
        yield scale, None, list(scale.shape)
        return
    if not per_row and weights[0][dim] % BLOCK and weights[0][dim] < whole[dim]:
        raise ValueError(f"{name}'s shards must start at multiples of {BLOCK}, as its scales do")
    yield scale, dim, _whole(f"{name}.weight_scale", scales, dim)


def _whole(name: str, shards: list[_Shape], dim: int) -> _Shape:
    """A DTensor divides a dimension as `shard_range` does, and in no other way."""
    whole = list(shards[0])
    whole[dim] = sum(shard[dim] for shard in shards)
    for rank, shard in enumerate(shards):
        start, stop = shard_range(whole[dim], len(shards), rank)
        if shard != [*whole[:dim], stop - start, *whole[dim + 1 :]]:
            raise ValueError(
                f"the ranks' shapes of {name} are {shards}, but a DTensor needs shards that follow "
                f"shard_range in dimension {dim}"
            )
    return whole
