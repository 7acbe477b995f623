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
    """Reduce `x` over the ranks, and give every rank the result. Collective.

    Sums run in rank order and round once, so every rank gets the same bits.

    With `quant`, about half the bytes of bf16 travel. Each rank's `x` is quantised, the terms are
    summed in fp32, and that sum is quantised once more. So an element's error is at most that of
    `world_size + 1` quantisations, plus the rounding to `x.dtype`. One such error is `amax / 254`
    for int8. For fp8 it is `|value| / 16`, or `step / 1024` if that is more. `quantize` explains
    `amax` and `step`. A last dimension above 32768 is cut into chunks of 8192.

    Args:
        x: This rank's term, of the same shape and dtype on all ranks: bf16, fp16, fp32, fp64, int8,
            uint8, int16, int32 or int64.
        ctx: The context.
        op: `"sum"`, `"avg"`, `"min"` or `"max"`. Integer sums wrap, an integer average truncates,
            and min and max propagate NaN.
        quant: The format in which the values travel: `"fp8_per_token"`, `"fp8_per_group"`,
            `"int8_per_token"` or `"mxfp8"`. It needs bf16, fp16 or fp32, and `"sum"` or `"avg"`.
        out: A tensor for the result. `out=x` works in place.
        algorithm: `"packets"`, `"relayed"`, `"one_shot"`, `"direct"` or `"streamed"`, which is the
            only one with `quant`. By default symfuse chooses.

    Returns:
        The result, in the shape and dtype of `x`.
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
    """Reduce `x` over the ranks, and give each rank its own shard of the result. Collective.

    Args:
        x: This rank's term, as for `all_reduce`.
        ctx: The context.
        op: `"sum"`, `"avg"`, `"min"` or `"max"`, as for `all_reduce`.
        dim: The dimension that the ranks divide. Any but the outermost costs a local copy.
        sizes: Each rank's size along `dim`, as Python integers. By default they follow
            `shard_range`, so the ranks need not divide the dimension evenly.
        out: A tensor for the result.
        algorithm: `"packets"`, `"direct"` or `"streamed"`. By default symfuse chooses.

    Returns:
        This rank's shard.

    Raises:
        ValueError: `sizes` do not add up to the size of `x` along `dim`.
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
    """Concatenate every rank's `x`, and give every rank the result. Collective.

    Args:
        x: This rank's shard, of any dtype.
        ctx: The context.
        dim: The dimension along which the shards are joined. Any but the outermost costs a local
            copy.
        sizes: Each rank's size along `dim`, as Python integers. Unequal shards need them.
        out: A tensor for the result. If it is on the heap, the peers can write straight into it.
        algorithm: `"packets"`, `"direct"` or `"streamed"`. By default symfuse chooses.

    Returns:
        The shards, in rank order.

    Raises:
        MismatchError: The shards differ in shape, and `sizes` does not say so.
    """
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
    """Split `x` into a part for each rank, exchange the parts, and join those that arrive.

    Collective. For Ulysses attention, `dim=2, concat_dim=1` goes from
    `[batch, own tokens, heads, d]` to `[batch, tokens, own heads, d]`.

    Args:
        x: This rank's tensor, of any dtype. Part `p` goes to rank `p`.
        ctx: The context.
        dim: The dimension along which `x` is split. Without `concat_dim`, any but the outermost
            costs a local copy.
        concat_dim: The dimension along which the parts are joined, if it is not `dim`. On one node
            such a call copies nothing, and its algorithm is `"streamed"`. Its two lists of sizes
            are the same on all ranks.
        send_sizes: The size along `dim` of the part for each rank, as Python integers. By default
            the parts are equal. Give both lists on every rank, or on none.
        recv_sizes: The size of the part from each rank, along the dimension that is joined.
        out: A tensor for the result.
        algorithm: `"packets"`, `"direct"` or `"streamed"`. By default symfuse chooses.

    Returns:
        The parts that arrived, in rank order.

    Raises:
        ValueError: There are no sizes, and the ranks cannot share `dim` equally.
        MismatchError: A rank sends another size than its peer expects.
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
    """Overwrite every rank's `x` with that of rank `src`. Collective.

    Args:
        x: A tensor of any dtype, in the same shape on all ranks.
        ctx: The context.
        src: The rank that sends, counted within the context.
        algorithm: `"packets"`, `"direct"` or `"streamed"`. By default symfuse chooses.

    Returns:
        `x` itself.
    """
    return run(Broadcast, ctx, x=x, src=src, algorithm=algorithm, out=x)


@never_compiled
def barrier(ctx: Context) -> None:
    """Hold the current stream until every rank's stream has come this far. Collective.

    The host does not wait. To hold it too, call `ctx.synchronize()` afterwards.

    Args:
        ctx: The context.
    """
    run(Barrier, ctx)
