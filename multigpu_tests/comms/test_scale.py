"""Tensors and call counts that only a GPU gets through in time."""

import pytest
import torch

import symfuse
from multigpu_tests.calls import Call
from multigpu_tests.helpers import per_rank, place
from tests import reference
from tests.formats import PER_TOKEN, as_quant
from tests.tensors import random

pytestmark = [pytest.mark.gpu, pytest.mark.ranks(2)]

# A large tensor repeats one block, whose prime row count makes a wrapped offset show.
BLOCK = (61, 7168)
LARGER_THAN_THE_HEAP = 400  # blocks: 334 MiB
OVER_2_TO_THE_31 = 4920  # blocks: 2,151,260,160 elements
GIB = 2**30
SIZES = ["large", "huge", "huge-heap"]


def prepare(new_context, size):
    """A context, every rank's block, this rank's tensor of them, and how many it holds."""
    count = LARGER_THAN_THE_HEAP if size == "large" else OVER_2_TO_THE_31
    torch.cuda.empty_cache()
    if size != "large" and torch.cuda.mem_get_info()[1] < 39 * GIB:
        pytest.skip("needs a GPU of 40 GB")
    ctx = new_context(heap_size=5 * GIB if size == "huge-heap" else "256MiB")
    blocks = per_rank(ctx, BLOCK)
    shape = (count * BLOCK[0], BLOCK[1])
    if size == "huge-heap":
        x = ctx.empty(shape, dtype=torch.bfloat16)
    else:
        x = torch.empty(shape, dtype=torch.bfloat16, device=ctx.device)
    x.view(count, *BLOCK).copy_(place(ctx, blocks[ctx.rank]))
    return ctx, blocks, x, count


def assert_repeats(tensor, block, count):
    assert tensor.dtype == block.dtype
    assert tensor.shape == (count * len(block), *block.shape[1:])
    expected = block.view(torch.uint8).flatten().to(tensor.device)
    for index, part in enumerate(tensor.view(torch.uint8).view(count, -1).split(256)):
        assert (part == expected).all(), f"in blocks {256 * index} and on"


@pytest.mark.parametrize("size", SIZES)
def test_all_reduce_of_a_very_large_tensor(new_context, size):
    ctx, blocks, x, count = prepare(new_context, size)
    result = symfuse.all_reduce(x, ctx)
    ctx.synchronize()
    assert_repeats(result, reference.reduce(blocks), count)


@pytest.mark.parametrize("size", SIZES)
def test_the_fused_norm_of_a_very_large_tensor(new_context, size):
    ctx, blocks, x, count = prepare(new_context, size)
    weight, residual = random(BLOCK[1:], seed=98), random(BLOCK, seed=99)
    shard = place(ctx, residual).repeat(count // 2, 1)
    result = symfuse.reduce_scatter_rmsnorm(
        x,
        place(ctx, weight),
        ctx,
        residual=shard,
        quant=as_quant(PER_TOKEN, ctx.device),
        gather=True,
    )
    ctx.synchronize()
    y, h = reference.rmsnorm(reference.reduce(blocks), weight, residual)
    values, scales = reference.quantize(y, PER_TOKEN)
    assert_repeats(result.values, values, count)
    assert_repeats(result.scales, scales, count)
    assert_repeats(result.residual, h, count // 2)


def test_ten_thousand_calls_grow_neither_heap_nor_device_memory(ctx):
    names = ["all_reduce", "all_gather", "all_reduce_rmsnorm", "reduce_scatter_rmsnorm"]
    calls = [Call(ctx, name) for name in names]

    def footprint(rounds):
        for _ in range(rounds):
            for call in calls:
                call(fresh=True)
        probe = ctx.empty((2**20,), dtype=torch.uint8)
        first_free_byte = probe.data_ptr()
        ctx.free(probe)
        ctx.synchronize()
        return first_free_byte, torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    before = footprint(2)
    after = footprint(2500)
    assert after[0] == before[0]
    assert after[1] <= before[1] and after[2] <= before[2], (before, after)
    for call in calls:
        call.check(call())
