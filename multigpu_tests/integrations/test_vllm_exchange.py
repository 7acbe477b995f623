"""The vLLM plugin's expert parallelism, with a stand-in for vLLM's experts."""

import pytest
import torch

from multigpu_tests.integrations.test_serving import as_a_replay
from multigpu_tests.runtime.test_faults import SHORT
from symfuse import PeerTimeoutError
from symfuse.integrations.vllm.moe_exchange import Exchange
from tests.tensors import assert_same_bits, random_bits

OWN, TOP_K, HIDDEN = 2, 3, 24


def batch(ctx, tokens, seed, dtype=torch.bfloat16):
    """Tokens, weights, ids and scales. The floats have any bits, those of NaN too."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(-1, OWN * ctx.world_size, (tokens, TOP_K), generator=generator)
    ids[1:2] = -1  # As vLLM marks a graph's padding.
    weights, scales = (random_bits((tokens, n), torch.float32, seed) for n in (TOP_K, 2))
    parts = random_bits((tokens, HIDDEN), dtype, seed), weights, ids, scales
    return [part.to(ctx.device) for part in parts]


def round_trip(ctx, exchange, own, longest):
    """Each rank answers a token with its first id, times a power of ten that names the rank."""
    arrived = exchange.send(*own[:3], own[3:], longest)
    answers = (arrived[2][:, :1] * 10.0**ctx.rank).expand(-1, 4).contiguous()
    return arrived, exchange.bring_back(answers, answers.new_empty(len(own[0]), 4))


def check(ctx, batches, arrived, result):
    everyones = [torch.cat(parts) for parts in zip(*batches, strict=True)]
    wanted = (everyones[2] // OWN == ctx.rank).any(1)
    count = int(wanted.sum())
    for actual, sent in zip(arrived, everyones, strict=True):
        assert actual.is_contiguous() and len(actual) == ctx.world_size * max(
            len(parts[0]) for parts in batches
        )
        assert_same_bits(actual[:count], sent.view(torch.uint8)[wanted].view(sent.dtype))
    x, weights, spare_ids, scales = (part[count:] for part in arrived)
    assert not any(part.view(torch.uint8).any() for part in (x, weights, scales))
    assert ((spare_ids >= 0) & (spare_ids < OWN * ctx.world_size)).all()
    ids = batches[ctx.rank][2]
    factors = sum((ids // OWN == rank).any(1) * 10.0**rank for rank in range(ctx.world_size))
    assert torch.equal(result, (ids[:, 0] * factors)[:, None].expand(-1, 4))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_a_rank_gets_the_tokens_of_its_experts_bit_for_bit(ctx, dtype):
    batches = [batch(ctx, tokens, rank, dtype) for rank, tokens in enumerate((4, 0, 3))]
    exchange = Exchange(ctx, OWN * ctx.world_size)
    check(ctx, batches, *round_trip(ctx, exchange, batches[ctx.rank], 4))


@pytest.mark.gpu
@pytest.mark.ranks(2, 4)
def test_a_graph_replays_with_new_routing(ctx):
    exchange, own = Exchange(ctx, OWN * ctx.world_size), batch(ctx, 5, 0)
    round_trip(ctx, exchange, own, 5)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = round_trip(ctx, exchange, own, 5)
    for step in range(10):
        batches = [batch(ctx, 5, 10 * step + rank) for rank in range(ctx.world_size)]
        for captured, new in zip(own, batches[ctx.rank], strict=True):
            captured.copy_(new)
        graph.replay()
        check(ctx, batches, *results)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_a_failed_dispatch_gives_the_experts_no_wild_id(new_context):
    ctx = new_context(timeout=SHORT)
    exchange, own = Exchange(ctx, 2 * OWN), batch(ctx, 3, 0)
    round_trip(ctx, exchange, own, 3)
    if ctx.rank == 0:
        ids = as_a_replay(ctx, lambda: exchange.send(*own[:3], own[3:], 3)[2])
        assert ((ids >= -1) & (ids < 2 * OWN)).all()
    torch.distributed.barrier()
    with pytest.raises(PeerTimeoutError):
        ctx.raise_if_failed()
