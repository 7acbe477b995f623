"""All-gather. A rank sends its `x` to each peer."""

import math
from collections.abc import Sequence

import torch

from symfuse.comms.arguments import (
    Output,
    check_dim,
    check_tensor,
    dense,
    gather_sizes,
    heap_offset,
    overlap,
    resized,
)
from symfuse.comms.cost import choose
from symfuse.comms.move import Move, launch_move, move_costs
from symfuse.comms.schedule import Parts
from symfuse.runtime.context import Context, start_call
from symfuse.runtime.repeat import repeatable
from symfuse.runtime.spanning import may_span


@repeatable
@may_span
def all_gather(
    x: torch.Tensor,
    ctx: Context,
    *,
    dim: int = 0,
    sizes: Sequence[int] | None = None,
    out: torch.Tensor | None = None,
    algorithm: str | None = None,
) -> torch.Tensor:
    """Concatenate every rank's `x` along `dim`. Unequal shards need `sizes`, one per rank."""
    with start_call(ctx, "all_gather") as call:
        check_tensor("x", x, ctx.device)
        dim = check_dim(x, dim)
        sizes = gather_sizes(call, sizes, x.shape[dim])
        shape = resized(x.shape, dim, sum(sizes))
        result = Output("out", out, shape, x.dtype, x.device, dim=dim)
        x, gathered = dense(x, dim), result.buffer

        shards = Parts.adjacent([size * math.prod(x.shape[1:]) * x.itemsize for size in sizes])
        in_place = x.data_ptr() == gathered.data_ptr() + shards.offsets[ctx.rank]
        if overlap(x, gathered) and not in_place:
            x = x.clone()

        costs = move_costs(call.comm, max(shards.counts), heap_offset(call, gathered) is not None)
        launch_move(
            call,
            Move(x, gathered, Parts.overlaid([x.nbytes] * ctx.world_size), shards),
            choose(call, algorithm, gathered.nbytes, costs),
            {"shape": shape, "dtype": x.dtype, "dim": dim, "sizes": sizes},
        )
        return result.deliver()
