"""What `scripts/memcheck` runs on two ranks: every kernel, at sizes that end in mid-tile."""

import sys
import time
import types

import torch

import symfuse
from multigpu_tests import calls, gemms
from multigpu_tests.api import test_autograd
from multigpu_tests.fused import test_dispatch_to_ranks as to_ranks
from multigpu_tests.fused.test_dispatch import Traffic
from multigpu_tests.fused.test_moe import Layer
from multigpu_tests.fused.test_moe_ending import Ending
from multigpu_tests.helpers import mine, per_rank, place
from multigpu_tests.nodes import spanning
from symfuse.multinode import handover
from tests import reference
from tests.experts import normal, random_model
from tests.formats import as_quant, assert_same_quantized
from tests.reference import Format
from tests.reference.nodes import reduce_across
from tests.tensors import assert_same_bits, random


def collectives_and_norms(ctx):
    for name, algorithm in calls.PATHS:
        calls.run_and_check(ctx, name, algorithm, rows=7)
    for name in ("all_reduce_rmsnorm", "reduce_scatter_rmsnorm"):
        calls.run_and_check(ctx, name, "packets", rows=3, hidden=2500)  # programs share a row
    for algorithm in ("direct", "streamed"):  # with rows for all programs, it is one kernel
        calls.run_and_check(ctx, "all_reduce_rmsnorm", algorithm, rows=61)
    calls.run_and_check(ctx, "all_reduce_rmsnorm", "relayed", rows=2, hidden=1003)


def odd_sizes(ctx):
    calls.run_and_check(ctx, "all_reduce", "packets", hidden=77)
    calls.run_and_check(ctx, "reduce_scatter_rmsnorm", "streamed", hidden=77)
    xs, sizes = per_rank(ctx, (5, 77)), [[1, 4], [5, 0]]
    options = {"send_sizes": sizes[ctx.rank], "recv_sizes": [row[ctx.rank] for row in sizes]}
    received = symfuse.all_to_all(mine(ctx, xs), ctx, **options)
    assert_same_bits(received, reference.all_to_all(xs, ctx.rank, sizes))


def quantisation(ctx):
    x = random((7, 330))  # the last group is short
    for fmt in (Format("fp8_per_group", layout="column_major"), Format("nvfp4", layout="swizzled")):
        quant, expected = as_quant(fmt, ctx.device), reference.quantize(x, fmt)
        planes = symfuse.quantize(place(ctx, x), quant)
        assert_same_quantized(planes, expected)
        assert_same_bits(symfuse.dequantize(*planes, quant), reference.dequantize(*expected, fmt))


def experts(ctx):
    model, x = random_model(ctx.device, "fp8_per_block", hidden=160, inner=32), normal((7, 160))
    result = symfuse.shared_expert(place(ctx, x), model.experts, ctx, gather=True)
    model.assert_close(result, model.exact(x).sum(0))
    result = symfuse.shared_expert(place(ctx, x), model.experts, ctx)
    model.assert_close(calls.own_rows(ctx, result), calls.own_rows(ctx, model.exact(x).sum(0)))
    Traffic(ctx, (5, 2)).round_trip()
    Traffic(ctx, (5, 2)).round_trip(layout="packed")
    layer = Layer(Traffic(ctx, (5, 2)), shared_count=1)
    layer.check(layer())
    for tokens in (1, 130):  # Without a sort, and with one by several programs.
        ids = torch.arange(2 * tokens, device=ctx.device).view(tokens, 2) % 3
        x = normal((tokens, 160)).to(ctx.device)
        assert symfuse.routed_experts(x, ids, ids.float(), model.experts).isfinite().all()
    batches = [to_ranks.batch(ctx, tokens, rank, hidden=77) for rank, tokens in enumerate((5, 2))]
    to_ranks.check(ctx, batches, *to_ranks.round_trip(ctx, batches[ctx.rank], 5))
    for algorithm in ("packets", "relayed", "streamed"):
        ending = Ending(ctx, 3, hidden=2500)
        assert_same_bits(ending(algorithm=algorithm).values, ending.unfused().values)


def training(ctx):
    for kind in test_autograd.NORMS:
        test_autograd.check(
            ctx, *test_autograd.norm(ctx, kind, (7, 77), residual_dtype=torch.float32)
        )
    test_autograd.check(ctx, *test_autograd.collective(ctx, "ulysses"))


def matmuls(ctx):
    for kind, algorithm in gemms.PATHS:
        call = kind(ctx, algorithm, [5, 23], bias=True)
        call.check(call())
    scaled = {"depth": 136, "width": 130, "scaling": ("tensor", "row"), "bias": True}
    call = gemms.Gather(ctx, "sequential", [4, 3], **scaled)
    call.check(call())


def two_nodes(ctx):
    with spanning(symfuse.Context, "ab", device=ctx.device, timeout=120, programs=4) as apart:
        xs = per_rank(apart, (7, 77))
        assert_same_bits(symfuse.all_reduce(mine(apart, xs), apart), reduce_across(xs, "ab"))
        test_autograd.check(apart, *test_autograd.norm(apart, "gather", (7, 77)))


def around_nccl(ctx):
    ctx.launch(handover._enter_kernel, 1)
    ctx.launch(handover._leave_kernel, 1)


def overrun(ctx):
    """A real kernel, on an input that is 16 bytes shorter than it claims. Memcheck must object."""
    call = calls.Call(ctx, "all_reduce", "packets", rows=7)
    short = torch.empty(call.x.nbytes - 16, dtype=torch.uint8, device=ctx.device)
    claim = short.__cuda_array_interface__ | {"shape": (call.x.nbytes,)}
    whole = torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=claim))
    call.x = whole.view(call.x.dtype).view(call.x.shape)
    call()


FAMILIES = (
    collectives_and_norms,
    odd_sizes,
    quantisation,
    experts,
    training,
    matmuls,
    two_nodes,
    around_nccl,
)

if __name__ == "__main__":
    torch.set_num_threads(1)
    with symfuse.init("64MiB", timeout=120, programs=4) as ctx:
        started = time.monotonic()
        for family in [overrun] if sys.argv[1:] == ["--overrun"] else FAMILIES:
            family(ctx)
            ctx.synchronize()
            if ctx.rank == 0:
                print(f"[{time.monotonic() - started:5.1f} s] {family.__name__}", flush=True)
