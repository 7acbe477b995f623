"""The plain collectives."""

from collections.abc import Sequence

from torch import Tensor

from symfuse.api.context import Context
from symfuse.api.run import run
from symfuse.comms.all_gather import AllGather
from symfuse.comms.all_reduce import AllReduce
from symfuse.comms.all_to_all import AllToAll
from symfuse.comms.barrier import Barrier
from symfuse.comms.broadcast import Broadcast
from symfuse.comms.reduce_scatter import ReduceScatter
from symfuse.fused.quant.all_reduce import AllReduceQuant
from symfuse.fused.quant.formats import QuantLike
from symfuse.runtime.torch_private import never_compiled


@never_compiled
def all_reduce(
    x: Tensor,
    ctx: Context,
    *,
    op: str = "sum",
    quant: QuantLike | None = None,
    out: Tensor | None = None,
    algorithm: str | None = None,
) -> Tensor:
    """Reduce `x` over the ranks with "sum", "avg", "min" or "max". `out=x` works in place.

    `quant` sends 8-bit values, at some cost in accuracy. The result has `x`'s dtype all the same.
    """
    if quant is None:
        return run(AllReduce, ctx, x=x, op=op, out=out, algorithm=algorithm)
    return run(AllReduceQuant, ctx, x=x, op=op, quant=quant, out=out, algorithm=algorithm)


@never_compiled
def reduce_scatter(
    x: Tensor,
    ctx: Context,
    *,
    op: str = "sum",
    dim: int = 0,
    sizes: Sequence[int] | None = None,
    out: Tensor | None = None,
    algorithm: str | None = None,
) -> Tensor:
    """Reduce `x` over the ranks, and return this rank's shard along `dim`.

    Shards follow `shard_range` unless `sizes` gives one size per rank.
    """
    return run(ReduceScatter, ctx, x=x, op=op, dim=dim, sizes=sizes, out=out, algorithm=algorithm)


@never_compiled
def all_gather(
    x: Tensor,
    ctx: Context,
    *,
    dim: int = 0,
    sizes: Sequence[int] | None = None,
    out: Tensor | None = None,
    algorithm: str | None = None,
) -> Tensor:
    """Concatenate every rank's `x` along `dim`. Unequal shards need `sizes`, one per rank."""
    return run(AllGather, ctx, x=x, dim=dim, sizes=sizes, out=out, algorithm=algorithm)


@never_compiled
def all_to_all(
    x: Tensor,
    ctx: Context,
    *,
    dim: int = 0,
    concat_dim: int | None = None,
    send_sizes: Sequence[int] | None = None,
    recv_sizes: Sequence[int] | None = None,
    out: Tensor | None = None,
    algorithm: str | None = None,
) -> Tensor:
    """Split `x` along `dim`, send part `p` to rank `p`, and concatenate what arrives.

    They are joined along `concat_dim`, which is `dim` by default. Parts are equal unless every rank
    gives both `send_sizes`, along `dim`, and `recv_sizes`, along `concat_dim`.
    """
    return run(
        AllToAll,
        ctx,
        x=x,
        dim=dim,
        concat_dim=concat_dim,
        send_sizes=send_sizes,
        recv_sizes=recv_sizes,
        out=out,
        algorithm=algorithm,
    )


@never_compiled
def broadcast(x: Tensor, ctx: Context, *, src: int = 0, algorithm: str | None = None) -> Tensor:
    """Overwrite every rank's `x` with rank `src`'s, and return `x`."""
    return run(Broadcast, ctx, x=x, src=src, algorithm=algorithm, out=x)


@never_compiled
def barrier(ctx: Context) -> None:
    """Hold this stream until every rank's stream has come this far. The host does not wait."""
    run(Barrier, ctx)
