"""The Iris context and its collectives."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from symfuse.api import collectives
from symfuse.api.context import Context
from symfuse.api.norms import reduce_scatter_rmsnorm
from symfuse.fused.quant.formats import Quant
from symfuse.fused.rows import FLOATS
from symfuse.launchers import init
from symfuse.runtime.arch import resolve_device
from symfuse.runtime.calls import check_tensor
from symfuse.runtime.memory.heap import ALIGNMENT, heap_size_for
from symfuse.runtime.sizes import parse_size, round_up, shard_range

_LEAST_HEAP = 16 << 20  # Its workspace takes the longest row on the most ranks.


class _Iris:
    """What programs use of an Iris instance."""

    def __init__(self, ctx: Context) -> None:
        self._ctx, self.cur_rank, self.num_ranks = ctx, ctx.rank, ctx.world_size
        bases = torch.tensor(ctx._executor.comm.heaps, dtype=torch.int64)
        self.heap_bases = bases.to(ctx.device).view(torch.uint64)

    def empty(self, *size: Any, dtype: torch.dtype | None = None, device: Any = None) -> Tensor:
        if device is not None and resolve_device(device) != self._ctx.device:
            raise ValueError(
                f"the heap is on {self._ctx.device}, not on {device}: leave out device"
            )
        return self._ctx.empty(size[0] if len(size) == 1 else size, dtype)

    def zeros(self, *size: Any, **options: Any) -> Tensor:
        return self.empty(*size, **options).zero_()

    def ones(self, *size: Any, **options: Any) -> Tensor:
        return self.empty(*size, **options).fill_(1)

    def barrier(self) -> None:
        """Holds the host too."""
        collectives.barrier(self._ctx)
        self._ctx.synchronize()


class IrisCommContext:
    """A `with` block that calls `symfuse.init`, and closes the context at its end. Collective.

    Its tensors stay valid after the block.

    Args:
        heap_size: The bytes for your tensors. symfuse adds its workspace to them.

    Attributes:
        cur_rank (int): This rank.
        num_ranks (int): The number of ranks.
        context (Context): The `symfuse.Context`, within the block.
        iris_ctx (Any): What programs use of an Iris instance: `empty`, `zeros`, `ones`, `barrier`,
            `cur_rank`, `num_ranks` and `heap_bases`. Allocation is collective.
    """

    def __init__(self, heap_size: int = 1 << 30) -> None:
        self.heap_size = parse_size(heap_size)
        self.context: Context | None = None
        self.iris_ctx: Any = None

    def __enter__(self) -> "IrisCommContext":
        if self.context is not None:
            raise RuntimeError("this IrisCommContext has been entered already: make another")
        self.context = init(max(heap_size_for(self.heap_size), _LEAST_HEAP))
        self.cur_rank, self.num_ranks = self.context.rank, self.context.world_size
        self.iris_ctx = _Iris(self.context)
        return self

    def __exit__(self, *error: Any) -> None:
        ctx, self.context = _context(self), None
        ctx.__exit__(*error)

    @property
    def is_initialized(self) -> bool:
        """Whether the `with` block is open."""
        return self.context is not None

    def get_heap_bases(self) -> Tensor:
        """Return the address of every rank's heap, as this rank's kernels see it."""
        _context(self)
        return self.iris_ctx.heap_bases


def _context(ctx: IrisCommContext | None) -> Context:
    if not isinstance(ctx, IrisCommContext):
        raise ValueError(f"ctx must be an IrisCommContext, got {type(ctx).__name__}")
    if ctx.context is None:
        raise RuntimeError("an IrisCommContext works only within its `with` block")
    return ctx.context


def _is_quantised(quant_mode: str) -> bool:
    if quant_mode not in ("none", "fp8_per_token"):
        raise ValueError(f"quant_mode must be 'none' or 'fp8_per_token', got {quant_mode!r}")
    return quant_mode != "none"


def calculate_heap_size(
    M: int,
    N: int,
    dtype: torch.dtype,
    world_size: int | None = None,
    quant_mode: str = "none",
    all_gather: bool = True,
    overhead_factor: float = 1.2,
) -> int:
    """Return the bytes of an `[M, N]` input and of every buffer that the fused operation takes.

    Args:
        M: The input's rows.
        N: Their length.
        dtype: The input's dtype.
        world_size: The number of ranks, by default that of the default process group.
        quant_mode: `"none"` or `"fp8_per_token"`.
        all_gather: Count the buffer of the gathered rows too.
        overhead_factor: A factor on the sum.
    """
    if world_size is None and not dist.is_initialized():
        raise RuntimeError("there is no default process group, so world_size is needed")
    _, rows = shard_range(M, dist.get_world_size() if world_size is None else world_size, 0)
    quantised, size = _is_quantised(quant_mode), dtype.itemsize
    columns = M * size, rows * size, rows * quantised, M * all_gather * (1 if quantised else size)
    return math.ceil(overhead_factor * sum(round_up(N * column, ALIGNMENT) for column in columns))


def reduce_scatter(
    input_tensor: Tensor,
    ctx: IrisCommContext | None = None,
    block_m: int = 16,
    block_n: int = 64,
    group_size_m: int = 8,
    num_sms: int = 256,
) -> Tensor:
    """Sum `input_tensor` over the ranks, and return this rank's rows. Collective.

    The ranks must divide the rows evenly. `ctx` is required, and the arguments after it are
    ignored.
    """
    found = _context(ctx)
    sizes = [len(input_tensor) // found.world_size] * found.world_size
    return collectives.reduce_scatter(input_tensor, found, sizes=sizes)


def all_gather(
    input_shard: Tensor,
    ctx: IrisCommContext | None = None,
    block_m: int = 64,
    block_n: int = 64,
    group_size_m: int = 8,
    num_sms: int = 256,
) -> Tensor:
    """Return the rows of all ranks' `input_shard`, which have one shape. Collective.

    `ctx` is required, and the arguments after it are ignored.
    """
    return collectives.all_gather(input_shard, _context(ctx))


def reduce_scatter_rmsnorm_quant_all_gather(
    input_tensor: Tensor,
    gamma: Tensor,
    epsilon: float = 1e-6,
    ctx: IrisCommContext | None = None,
    quant_mode: str = "none",
    do_allgather: bool = True,
    rs_buffer: Tensor | None = None,
    norm_buffer: Tensor | None = None,
    fp8_out: Tensor | None = None,
    gather_out: Tensor | None = None,
    *,
    return_scales: bool = False,
) -> tuple[Tensor | None, ...]:
    """Run `symfuse.reduce_scatter_rmsnorm`, with AITER's arguments and results. Collective.

    Args:
        input_tensor: `[M, N]`, this rank's term. The ranks must divide `M` evenly.
        gamma: `[N]`, the norm's weight.
        epsilon: It is added to the mean square.
        ctx: The open context, which is required.
        quant_mode: `"none"` or `"fp8_per_token"`. fp8 is e4m3fn, unless `fp8_out` is e4m3fnuz.
        do_allgather: Gather all ranks' rows.
        rs_buffer: A tensor for this rank's rows of the sum.
        norm_buffer: A tensor for its normalised rows.
        fp8_out: A tensor for its quantised rows.
        gather_out: A tensor for the gathered rows.
        return_scales: Add a fourth result: the fp32 `[rows, 1]` scales of the gathered rows, or
            without a gather those of this rank's.

    Returns:
        `(normalised shard, fp8 shard, gathered rows)`. One of the two shards is None, as
        `quant_mode` says, and so are the gathered rows without a gather. The normalised shard is
        fp32, but has been rounded to the input's dtype.
    """
    found, x = _context(ctx), input_tensor
    with found._executor.refusing("reduce_scatter_rmsnorm"):
        quantised = _is_quantised(quant_mode)
        check_tensor("input_tensor", x, found.device, dtypes=FLOATS)
        if x.dim() != 2 or len(x) % found.world_size:
            raise ValueError(
                f"input_tensor must be [M, N] with M a multiple of the {found.world_size} ranks, "
                f"got {list(x.shape)}"
            )
        shard = len(x) // found.world_size, x.shape[1]
        if norm_buffer is not None:
            check_tensor("norm_buffer", norm_buffer, x.device, dtypes=FLOATS, shape=shard)
        if quantised and fp8_out is not None:
            check_tensor("fp8_out", fp8_out, x.device, shape=shard)
        fp8 = torch.float8_e4m3fn if fp8_out is None else fp8_out.dtype
        quant = Quant(quant_mode, dtype=fp8) if quantised else None

    out = gather_out if do_allgather else fp8_out if quantised else None
    result = reduce_scatter_rmsnorm(
        x,
        gamma,
        found,
        eps=epsilon,
        quant=quant,
        gather=do_allgather,
        out=(out, None) if quantised and out is not None else out,
        residual_out=rs_buffer,
        keep_normed=norm_buffer is not None,
    )
    own = slice(*shard_range(len(x), found.world_size, found.rank)) if do_allgather else slice(None)
    values = result.values[own]
    if norm_buffer is not None and result.normed is not None:
        norm_buffer.copy_(result.normed[own])
    elif not quantised:
        norm_buffer = values.to(torch.float32, copy=True)
    if quantised and do_allgather:
        values = values.clone() if fp8_out is None else fp8_out.copy_(values)
    shards = (None, values) if quantised else (norm_buffer, None)
    results = *shards, result.values if do_allgather else None
    return (*results, result.scales) if return_scales else results
