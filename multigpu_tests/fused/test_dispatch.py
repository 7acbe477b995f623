"""Dispatch and combine, bit for bit, under any routing."""

import re
from dataclasses import dataclass

import pytest
import torch

import symfuse
from multigpu_tests.helpers import delay, guarded, mine, on
from multigpu_tests.nodes import on_nodes, spanning
from multigpu_tests.runtime.test_faults import assert_faults, assert_poisoned
from symfuse import HeapExhaustedError, MismatchError, SymfuseError
from tests import reference
from tests.formats import as_quant
from tests.reference import Format, routing
from tests.tensors import assert_same_bits, random


def stand_in(expert, rows):
    """An expert whose result tells which one it was."""
    return (rows.float() * (1 + expert / 8)).to(rows.dtype)


@dataclass
class Traffic:
    """Every rank's tokens and choices. Random ids include -1 and repeats."""

    ctx: symfuse.Context
    tokens: tuple[int, ...]
    hidden: int = 72
    top_k: int = 3
    per_rank: int = 3
    max_tokens: int = 5
    dtype: torch.dtype = torch.bfloat16
    seed: int = 0

    def __post_init__(self):
        self.num_experts = self.per_rank * self.ctx.world_size
        generator = torch.Generator().manual_seed(self.seed)
        self.x, self.ids, self.weights = [], [], []
        for rank, count in enumerate(self.tokens):
            choices = (count, self.top_k)
            self.x.append(random((count, self.hidden), self.dtype, 100 * self.seed + rank))
            self.ids.append(torch.randint(-1, self.num_experts, choices, generator=generator))
            self.weights.append(torch.rand(choices, generator=generator))
        first = self.ctx.rank * self.per_rank
        self.own_experts = range(first, first + self.per_rank)

    def inputs(self):
        return [mine(self.ctx, tensors) for tensors in (self.x, self.ids, self.weights)]

    def dispatch(self, inputs=None, **options):
        options = {"num_experts": self.num_experts, "max_tokens": self.max_tokens} | options
        return symfuse.dispatch(*(inputs or self.inputs()), self.ctx, **options)

    def check_dispatch(self, result, fmt=None):
        capacity, start = self.ctx.world_size * self.max_tokens, 0
        assert (result.scales is None) == (fmt is None)
        is_packed = result.expert_ids is not None
        if not is_packed:
            assert result.tokens.shape == (self.per_rank, capacity, self.hidden)
        expert_ids = torch.full(result.tokens.shape[:1], -1, dtype=torch.int32)
        for index, expert in enumerate(self.own_experts):
            rows = [self.x[rank][token] for rank, token in routing.members(self.ids, expert)]
            assert result.counts[index] == len(rows)
            place = slice(start, start + len(rows)) if is_packed else (index, slice(len(rows)))
            if rows:
                planes = reference.quantize(torch.stack(rows), fmt) if fmt else [torch.stack(rows)]
                for actual, expected in zip(result, planes, strict=False):
                    assert_same_bits(actual[place], expected)
            expert_ids[start : start + len(rows)] = index
            start += len(rows) + -len(rows) % 128
        if is_packed:
            assert_same_bits(result.expert_ids, expert_ids)

    def run_experts(self, tokens, expert_ids=None):
        if expert_ids is not None:
            return stand_in(self.own_experts[0] + expert_ids[:, None], tokens)
        return torch.stack([*map(stand_in, self.own_experts, tokens)])

    def check_combine(self, result, **options):
        x, ids, weights = (each[self.ctx.rank] for each in (self.x, self.ids, self.weights))
        expected = routing.combine(stand_in, x, ids, weights, self.per_rank, **options)
        assert_same_bits(result, expected)

    def round_trip(self, inputs=None, **options):
        sent = self.dispatch(inputs, **options)
        self.check_dispatch(sent)
        y = self.run_experts(sent.tokens, sent.expert_ids)
        self.check_combine(symfuse.combine(y, sent.handle, self.ctx))


@pytest.mark.parametrize(
    ("tokens", "options"),
    [
        on(1, (4,), {"top_k": 1, "dtype": torch.float32, "hidden": 1}),
        on(2, (5, 2), {"hidden": 8200, "dtype": torch.float16, "per_rank": 1}),
        on(2, (0, 0), {}),
        on(3, (2, 5, 3), {"hidden": 37, "top_k": 8}),
        on(4, (0, 5, 0, 1), {}),
        on(8, (1, 2, 0, 2, 1, 1, 2, 1), {"per_rank": 1, "max_tokens": 2}),
    ],
)
def test_random_routing(ctx, tokens, options):
    Traffic(ctx, tokens, **options).round_trip()


@pytest.mark.gpu
@pytest.mark.ranks(2, 3, 8)
@pytest.mark.parametrize("tokens", [128, 600])
@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_a_large_models_sizes(ctx, tokens, layout):
    sizes = {"hidden": 7168, "top_k": 8, "per_rank": 4, "max_tokens": tokens}
    Traffic(ctx, (tokens,) * ctx.world_size, **sizes).round_trip(layout=layout)


@pytest.mark.parametrize(
    ("nodes", "tokens", "options"),
    [
        on_nodes("aa", (5, 2), {}),
        on_nodes("aa", (0, 0), {}, slow=True),
        on_nodes("aa", (2, 1), {"per_rank": 260, "top_k": 8, "hidden": 4}, slow=True),
        on_nodes("aa", (130, 3), {"max_tokens": 130}, slow=True),
        on_nodes("aab", (1, 2, 0), {"max_tokens": 2, "top_k": 1, "seed": 1}, slow=True),
    ],
)
def test_the_packed_layout(new_context, nodes, tokens, options):
    traffic = Traffic(spanning(new_context, nodes), tokens, **options)
    if tokens[0] > 128:  # An expert that takes two blocks of rows.
        traffic.ids[0][:, 0] = 1
    traffic.round_trip(layout="packed")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("ue8m0", [pytest.param(False, marks=pytest.mark.slow), True])
def test_packed_scales_lie_as_deep_gemm_takes_them(ctx, ue8m0):
    traffic, fmt = Traffic(ctx, (2, 1), hidden=600), Format("fp8_per_group", ue8m0=ue8m0)
    sent = traffic.dispatch(quant=as_quant(fmt, ctx.device), layout="packed")
    traffic.check_dispatch(sent, fmt)
    assert sent.scales.stride() == (1, len(sent.tokens)) and len(sent.tokens) % 128 == 0


@pytest.mark.parametrize("nodes", [on_nodes("aab", slow=True)])
def test_packed_scales_on_uneven_nodes(new_context, nodes):
    """The smaller node has room for more rows than the result, so its scales lie otherwise."""
    ctx, fmt = spanning(new_context, nodes), Format("fp8_per_group")
    traffic = Traffic(ctx, (0, 0, 3), hidden=256, top_k=1, per_rank=1, max_tokens=40)
    traffic.ids[2][:, 0] = torch.tensor([2, 0, 2])
    traffic.check_dispatch(traffic.dispatch(quant=as_quant(fmt, ctx.device), layout="packed"), fmt)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("name", "layout", "nodes"),
    [("fp8_per_token", "padded", "aa"), ("fp8_per_group", "packed", "ab")],
)
def test_tokens_that_are_quantised_already(new_context, name, layout, nodes):
    traffic = Traffic(ctx := spanning(new_context, nodes), (2, 1), hidden=328, max_tokens=2)
    (x, *choices), fmt = traffic.inputs(), Format(name)
    values, scales = symfuse.quantize(x, as_quant(fmt, ctx.device))
    sent = traffic.dispatch([values, *choices], x_scales=scales, layout=layout)
    traffic.check_dispatch(sent, fmt)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("chosen", [[4, 4, 4], [-1, -1, -1], [8, 6, 7]])
def test_every_token_makes_the_same_choices(ctx, chosen):
    traffic = Traffic(ctx, (3, 3, 3), max_tokens=3)
    traffic.ids = [torch.tensor([chosen] * 3, dtype=torch.int32)] * 3
    traffic.round_trip()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["fp8_per_token", "fp8_per_group"])
def test_tokens_travel_as_fp8(ctx, name):
    traffic, fmt = Traffic(ctx, (3, 4), hidden=328), Format(name)
    traffic.check_dispatch(traffic.dispatch(quant=as_quant(fmt, ctx.device)), fmt)


@pytest.mark.ranks(2)
def test_scale_residual_out_and_strided_inputs(ctx):
    traffic = Traffic(ctx, (4, 3))
    traffic.weights = [weights.bfloat16() for weights in traffic.weights]
    sent = traffic.dispatch([tensor.T.contiguous().T for tensor in traffic.inputs()])
    residual = random(traffic.x[ctx.rank].shape, seed=9)
    with guarded(ctx, residual) as out:
        y, options = traffic.run_experts(sent.tokens), {"residual": out.copy_(residual), "out": out}
        assert symfuse.combine(y, sent.handle, ctx, scale=2.5, **options) is out
    traffic.check_combine(out, scale=2.5, residual=residual)


@pytest.mark.ranks(2)
def test_handles_and_results_outlive_later_calls(ctx):
    batches = [Traffic(ctx, tokens, seed=seed) for seed, tokens in enumerate([(3, 1), (2, 4)])]
    sent = []
    for turn, traffic in enumerate(batches):
        delay(ctx, turn == ctx.rank)
        sent.append(traffic.dispatch())
    symfuse.all_reduce(torch.ones(4096, device=ctx.device), ctx, algorithm="streamed")
    for index in (1, 0, 1):
        traffic, result = batches[index], sent[index]
        traffic.check_dispatch(result)
        traffic.check_combine(
            symfuse.combine(traffic.run_experts(result.tokens), result.handle, ctx)
        )


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("hidden", "tokens"), [(4000, (7, 2)), (8200, (1, 3))])
def test_a_small_heap_takes_several_rounds_or_pools_channels(new_context, hidden, tokens):
    ctx = new_context(heap_size="1MiB", programs=2)
    Traffic(ctx, tokens, hidden=hidden, max_tokens=64, per_rank=1, dtype=torch.float32).round_trip()


@pytest.mark.ranks(2)
def test_too_small_a_heap_names_the_size_that_serves(new_context):
    sizes = {"hidden": 16384, "top_k": 3, "max_tokens": 2, "dtype": torch.float32}
    needed = symfuse.moe_heap_size(world_size=2, num_experts=6, **sizes)
    with pytest.raises(HeapExhaustedError, match=f"heap_size='{needed >> 20}MiB'"):
        Traffic(new_context(heap_size="1MiB"), (1, 1), **sizes).dispatch()
    Traffic(new_context(heap_size=needed), (1, 1), **sizes).round_trip()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stray", [6, -2, 2**32 + 1])
def test_an_id_out_of_range_is_a_sticky_error(new_context, stray):
    ctx = new_context()
    traffic = Traffic(ctx, (2, 3), hidden=8)
    traffic.ids[1][2, 1] = stray
    message = assert_faults(ctx, SymfuseError, traffic.dispatch)
    assert f"rank 1's topk_ids has the id {stray}," in message
    assert "num_experts=6" in message


@pytest.mark.ranks(2)
def test_ranks_that_disagree_on_max_tokens(new_context):
    ctx = new_context()
    traffic = Traffic(ctx, (2, 2), hidden=8, max_tokens=2 + ctx.rank)
    assert "max_tokens=3" in assert_faults(ctx, MismatchError, traffic.dispatch)


@pytest.mark.ranks(2)
def test_ranks_that_combine_different_dispatches_get_nan(new_context):
    ctx = new_context()
    traffic = Traffic(ctx, (2, 2))
    sent, out = [traffic.dispatch() for _ in range(2)][ctx.rank], mine(ctx, traffic.x)
    assert_faults(ctx, MismatchError, lambda: symfuse.combine(sent[0], sent.handle, ctx, out=out))
    assert_poisoned([out])


@pytest.mark.ranks(2)
def test_bad_arguments_leave_the_context_usable(ctx, new_context):
    traffic = Traffic(ctx, (3, 3))
    x, ids, weights = traffic.inputs()
    y, _, _, handle = traffic.dispatch()
    by_column = symfuse.Quant("fp8_per_group", layout="column_major")
    in_fp8 = [x.to(torch.float8_e4m3fn), ids, weights]
    for kind, text, call in [
        (ValueError, "3 tokens, but max_tokens is 2", lambda: traffic.dispatch(max_tokens=2)),
        (TypeError, "max_tokens must be an int", lambda: traffic.dispatch(max_tokens=5.0)),
        (ValueError, "cannot share num_experts=7", lambda: traffic.dispatch(num_experts=7)),
        (ValueError, "not as mxfp4", lambda: traffic.dispatch(quant="mxfp4")),
        (ValueError, "row-major", lambda: traffic.dispatch(quant=by_column)),
        (ValueError, "layout must be", lambda: traffic.dispatch(layout="landed")),
        (ValueError, "takes no x_scales", lambda: traffic.dispatch(x_scales=weights)),
        (ValueError, "needs x_scales", lambda: traffic.dispatch(in_fp8)),
        (ValueError, "x_scales has shape", lambda: traffic.dispatch(in_fp8, x_scales=weights)),
        (TypeError, "topk_ids has dtype", lambda: traffic.dispatch([x, weights, weights])),
        (ValueError, "[3, 72] and [2, 3]", lambda: traffic.dispatch([x, ids[:2], weights])),
        (ValueError, "topk_weights has shape", lambda: traffic.dispatch([x, ids, weights[:2]])),
        (ValueError, "top_k must be", lambda: traffic.dispatch([x, ids[:, :0], weights[:, :0]])),
        (TypeError, "handle must be", lambda: symfuse.combine(y, None, ctx)),
        (ValueError, "another context", lambda: symfuse.combine(y, handle, new_context())),
        (ValueError, "y has shape", lambda: symfuse.combine(y[:, :3], handle, ctx)),
        (ValueError, "residual has shape", lambda: symfuse.combine(y, handle, ctx, residual=x[:1])),
        (TypeError, "scale must be", lambda: symfuse.combine(y, handle, ctx, scale=weights)),
    ]:
        with pytest.raises(kind, match=re.escape(text)):
            call()
    traffic.check_combine(symfuse.combine(traffic.run_experts(y), handle, ctx))


@pytest.mark.gpu
@pytest.mark.ranks(2, 8)
@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_a_graph_replays_with_new_routing(ctx, layout):
    traffic = Traffic(ctx, (5,) * ctx.world_size)
    inputs, graph = traffic.inputs(), torch.cuda.CUDAGraph()
    traffic.round_trip(inputs, layout=layout)
    with torch.cuda.graph(graph):
        sent = traffic.dispatch(inputs, layout=layout)
        y = traffic.run_experts(sent.tokens, sent.expert_ids)
        result = symfuse.combine(y, sent.handle, ctx)
    for seed in range(1, 20):
        traffic = Traffic(ctx, traffic.tokens, seed=seed)
        for captured, new in zip(inputs, traffic.inputs(), strict=True):
            captured.copy_(new)
        delay(ctx, seed % ctx.world_size == ctx.rank)
        graph.replay()
        traffic.check_dispatch(sent)
        traffic.check_combine(result)


@pytest.mark.gpu
@pytest.mark.ranks(2)
def test_a_handle_may_be_dropped_while_another_stream_combines(ctx):
    traffic, other = Traffic(ctx, (5, 4)), torch.cuda.Stream()
    for _ in range(2):  # The first time, compiling holds the host back.
        tokens, _, _, handle = traffic.dispatch()
        y = traffic.run_experts(tokens)
        other.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(other):
            delay(ctx, 50)
            result = symfuse.combine(y, handle, ctx)
        del handle
        newcomers = [torch.zeros(16, device=ctx.device) for _ in range(64)]
        ctx.synchronize()
        traffic.check_combine(result)
        assert not any(tensor.any() for tensor in newcomers)
