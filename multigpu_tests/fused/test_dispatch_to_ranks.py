"""The vLLM plugin's dispatch, with a stand-in for vLLM's experts."""

import pytest
import torch

import symfuse
from multigpu_tests.helpers import delay
from multigpu_tests.integrations.test_serving import as_a_replay
from multigpu_tests.runtime.test_faults import SHORT
from symfuse.api.run import run
from symfuse.fused.moe.to_ranks import DispatchToRanks
from tests.tensors import assert_same_bits, random_bits

OWN, TOP_K, HIDDEN = 2, 3, 24


def batch(ctx, tokens, seed, dtype=torch.bfloat16, hidden=HIDDEN):
    """Tokens, weights, ids and scales. The floats have any bits, those of NaN too."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(-1, OWN * ctx.world_size + 1, (tokens, TOP_K), generator=generator)
    ids[1:2] = -1  # As vLLM marks a graph's padding.
    weights, scales = (random_bits((tokens, n), torch.float32, seed) for n in (TOP_K, 2))
    parts = random_bits((tokens, hidden), dtype, seed), weights, ids, scales
    return [part.to(ctx.device) for part in parts]


def send(ctx, own, longest):
    x, weights, ids, scales = own
    tokens = {"x": x, "topk_ids": ids, "topk_weights": weights, "scales": [scales]}
    return run(DispatchToRanks, ctx, **tokens, num_experts=OWN * ctx.world_size, max_tokens=longest)


def round_trip(ctx, own, longest):
    """Each rank answers a token with its first id, times a power of ten that names the rank."""
    arrived, handle = send(ctx, own, longest)
    answers = (arrived[2][:, :1] * 10.0**ctx.rank).expand(1, -1, 4).contiguous()
    return arrived, symfuse.combine(answers, handle, ctx)


def check(ctx, batches, arrived, result):
    world = ctx.world_size
    spare = torch.ones(world * max(len(parts[0]) for parts in batches), dtype=torch.bool)
    assert all(part.is_contiguous() and len(part) == len(spare) for part in arrived)
    for rank, parts in enumerate(batches):
        [wanted] = (parts[2] // OWN == ctx.rank).any(1).cpu().nonzero(as_tuple=True)
        spare[wanted * world + rank] = False
        for actual, sent in zip(arrived, parts, strict=True):
            assert_same_bits(as_bytes(actual)[wanted * world + rank], as_bytes(sent)[wanted])
    x, weights, _, scales = (as_bytes(part)[spare] for part in arrived)
    assert not any(part.any() for part in (x, weights, scales))
    spare_ids = arrived[2].cpu()[spare]
    assert ((spare_ids >= 0) & (spare_ids < OWN * world)).all()
    assert (spare_ids[:, :OWN] // OWN != ctx.rank).all()
    ids = batches[ctx.rank][2]
    factors = sum((ids // OWN == rank).any(1) * 10.0**rank for rank in range(world))
    assert torch.equal(result, (ids[:, 0] * factors)[:, None].expand(-1, 4))


def as_bytes(matrix):
    return matrix.view(torch.uint8).cpu()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_a_rank_gets_the_tokens_of_its_experts_bit_for_bit(ctx, dtype):
    batches = [batch(ctx, tokens, rank, dtype) for rank, tokens in enumerate((4, 0, 3))]
    check(ctx, batches, *round_trip(ctx, batches[ctx.rank], 4))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("hidden", [5001, 32768])
def test_tokens_stream_through_a_small_heap(new_context, hidden):
    """In several rounds, and if they are long, through the buffers of several channels."""
    ctx = new_context(heap_size="2MiB")
    counts = (3, 7) if ctx.device.type == "cpu" else (300, 500)
    batches = [batch(ctx, tokens, rank, hidden=hidden) for rank, tokens in enumerate(counts)]
    check(ctx, batches, *round_trip(ctx, batches[ctx.rank], max(counts)))


@pytest.mark.gpu
@pytest.mark.ranks(2, 4)
def test_a_graph_replays_with_new_routing(ctx):
    round_trip(ctx, own := batch(ctx, 5, 0), 5)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = round_trip(ctx, own, 5)
    for step in range(10):
        batches = [batch(ctx, 5, 10 * step + rank) for rank in range(ctx.world_size)]
        for captured, new in zip(own, batches[ctx.rank], strict=True):
            captured.copy_(new)
        delay(ctx, step % ctx.world_size == ctx.rank)
        graph.replay()
        check(ctx, batches, *results)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_a_failed_dispatch_gives_the_experts_no_wild_id(new_context):
    ctx = new_context(timeout=SHORT)
    round_trip(ctx, own := batch(ctx, 3, 0), 3)
    if ctx.rank == 0:
        ids = as_a_replay(ctx, lambda: send(ctx, own, 3)[0][2])
        assert ((ids >= 0) & (ids < 2 * OWN)).all()
    torch.distributed.barrier()
    with pytest.raises(symfuse.PeerTimeoutError):
        ctx.raise_if_failed()
