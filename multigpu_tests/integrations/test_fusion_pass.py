"""The Inductor pass, on model code that knows nothing of symfuse."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.nn.functional as F

import symfuse
from multigpu_tests.backends import calls, each_compiler, fused, symfuse_group
from multigpu_tests.helpers import mine, per_rank
from multigpu_tests.integrations.test_backend_models import llama, tensor_parallel
from symfuse.integrations import pooling
from symfuse.integrations.inductor import FusionPass

pytestmark = pytest.mark.tooling

HIDDEN = 256


def llama_norm(h, weight):
    wide = h.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(h.dtype)


def gemma_norm(h, weight):
    wide = h.float()
    scaled = wide / torch.sqrt((wide * wide).mean(-1, keepdim=True) + 0.5)
    return (scaled * (1 + weight.float())).to(h.dtype)


def quantised(y, scale=None, least=1 / (448 * 512)):
    """Returned as products, since a last bit of `y` can move a value by a whole step."""
    if scale is None:
        scale = (y.abs().amax(-1, keepdim=True).float() / 448).clamp(min=least)
    fp8 = torch.float8_e4m3fnuz if torch.version.hip else torch.float8_e4m3fn
    return (y.float() / scale).clamp(-448, 448).to(fp8), scale


def fusible(total, x, residual, weight):
    h = residual + total(x)
    yield h, llama_norm(h, weight)
    h = total(x.view(-1, HIDDEN)).view(x.shape) + h
    yield h, F.rms_norm(h.view(-1, HIDDEN), [HIDDEN], weight, 1e-3)
    h = total(x)
    yield h, gemma_norm(h, weight)
    wide = total(x).float() + (residual * 2).float()  # This residual comes after the all-reduce.
    yield wide.to(x.dtype), llama_norm(wide, weight).to(x.dtype)


def quantising(total, x, residual, weight):
    y = llama_norm(total(x) + residual, weight)
    yield y, *quantised(y.view(-1, HIDDEN))
    yield quantised(gemma_norm(total(x), weight).view(-1, 2, 128))
    yield quantised(llama_norm(total(x), weight), weight[:1].float().abs() + 0.1)
    yield quantised(llama_norm(total(x), weight), 0.25)[:1]
    yield quantised(llama_norm(total(x), weight), least=1.0)  # Not symfuse's scale.


def unfusible(total, x, residual, weight):
    bare = total(x)
    yield bare, llama_norm(bare + residual, weight)
    stream = total(x).float() + residual.float()  # Rounding this one would lose precision.
    yield stream, llama_norm(stream, weight).to(x.dtype)
    yield (llama_norm(total(x).float(), weight),)
    yield (llama_norm(total(x) + residual[0], weight),)
    yield (llama_norm(total(x, dist.ReduceOp.MAX), weight),)
    yield (llama_norm(total(x).view(-1, 128), weight[:128]),)  # For each head.
    h = total(x)
    yield (llama_norm(h, h[0, 0]),)


def assert_close(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    # Eager code rounds to bf16 after each step, and an fp8 value may then be its neighbour.
    rtol = 2**-3 if actual.itemsize == 1 else 2**-6
    torch.testing.assert_close(actual.float(), expected.float(), rtol=rtol, atol=2**-9)


@each_compiler
@pytest.mark.parametrize(
    ("model", "formats", "left"),
    [
        (fusible, [None] * 4, 0),
        (quantising, ["fp8_per_token", "fp8_per_group", "fp8_static", "fp8_static", None], 0),
        (unfusible, [], 7),
    ],
)
def test_the_pass_keeps_a_models_results(ctx, compiler, model, formats, left):
    if model is quantising and (
        torch.version.hip or not symfuse.is_supported(ctx.device, formats[0])
    ):
        pytest.skip("the model's e4m3 is not this device's")
    with symfuse_group(ctx) as group:

        def total(x, op=dist.ReduceOp.SUM):
            x = x.clone()
            dist.all_reduce(x, op, group)
            return x

        def run(*inputs):
            return [result for results in model(total, *inputs) for result in results]

        # The pass cannot know that residuals and weights are the same on all ranks: these are not.
        shapes = (3, 2, HIDDEN), (3, 2, HIDDEN), (HIDDEN,)
        inputs = [mine(ctx, per_rank(ctx, shape, seed=seed)) for seed, shape in enumerate(shapes)]
        for tensor in inputs[:2]:
            torch._dynamo.mark_dynamic(tensor, 0)
        compiled, sites = fused(run, compiler)
        results = compiled(*inputs)
        counts = {"all_reduce_rmsnorm": len(formats), "all_reduce": left}
        assert calls(group) == ({name: count for name, count in counts.items() if count}, {})
        assert [site["quant"] for site in sites] == formats
        assert [site["keep_normed"] for site in sites] == [
            quant == "fp8_per_token" for quant in formats
        ]
        for actual, expected in zip(results, run(*inputs), strict=True):
            assert_close(actual, expected)


@each_compiler
def test_a_group_of_another_backend_is_left_alone(ctx, compiler):
    def run(x):
        x = x.clone()
        dist.all_reduce(x)
        return llama_norm(x, x.new_ones(HIDDEN))

    before = FusionPass().uuid()
    with symfuse_group(ctx):
        assert FusionPass().uuid() != before
        compiled, sites = fused(run, compiler)
        x = per_rank(ctx, (2, HIDDEN), torch.float32)[ctx.rank].to(ctx.device)
        torch.testing.assert_close(compiled(x), run(x))
    assert not sites


@pytest.mark.ranks(1)
def test_a_fused_norm_leaves_no_conversion_behind(ctx):
    with symfuse_group(ctx) as group:

        def run(x, weight):
            return F.rms_norm(functional.all_reduce(x, "sum", group), [HIDDEN], weight)

        x = mine(ctx, per_rank(ctx, (2, HIDDEN)))
        compiled, sites = fused(run, "aot_eager")
        assert_close(compiled(x, x[0].clone()), run(x, x[0]))
        assert "convert_element_type" not in str(sites[0]["x"].graph)


@each_compiler
@torch.no_grad()
def test_a_large_batchs_producers_write_to_the_pool(ctx, compiler):
    with symfuse_group(ctx) as group, mock.patch.object(pooling, "LEAST_BYTES", 8 * HIDDEN * 4):

        def total(x):
            return functional.all_reduce(x, "sum", group)

        def run(x, w):
            first = llama_norm(total(x @ w) + x, w[0])
            second = llama_norm(total(first @ w) + first, w[1])  # It takes the first's buffer.
            unfused = total(second.sin()) + second
            shard = functional.reduce_scatter_tensor(unfused.T @ x, "sum", 0, group)
            kept = shard @ w
            return total(x) * 2, total(kept) * 2, kept, total(unfused * 2), shard * 2

        executor, seen = symfuse.group_context(group)._executor, []
        executor.observer = lambda _, call: seen.append(
            call["x"].data_ptr() in executor.heap.pooled
        )
        compiled, _ = fused(run, compiler)
        for rows in (8, 7, 12):
            shapes = (rows, HIDDEN), (HIDDEN, HIDDEN)
            x, w = (mine(ctx, per_rank(ctx, shape, torch.float32)) / 16 for shape in shapes)
            torch._dynamo.mark_dynamic(x, 0)
            before = x.clone()
            seen.clear()
            results = compiled(x, w)
            if compiler == "inductor":
                assert seen == [rows >= 8] * 3 + [True] + [False] * 3, seen
            assert torch.equal(x, before)
            torch.testing.assert_close(results, run(x, w), rtol=1e-3, atol=1e-3)


@each_compiler
@pytest.mark.ranks(2)
@torch.no_grad()
def test_a_linear_layer_joins_its_all_reduce_at_the_sizes_where_that_wins(ctx, compiler):
    with symfuse_group(ctx) as group, mock.patch.object(pooling, "LEAST_BYTES", 8 * HIDDEN * 2):

        def total(x):
            return functional.all_reduce(x, "sum", group)

        def run(x, w, residual, norm):
            h = total(F.linear(x, w, norm if ctx.rank else None)) + residual
            flat = total(F.linear(x[:, 0], w, norm))
            added = total(F.linear(x + 1, w) if ctx.rank else F.linear(x + 1, w) + norm)
            transposed = total(x @ w.T.contiguous())  # These two keep their GEMM.
            shared = F.linear(x * 2, w)
            sums = h, flat, added, transposed, total(shared)
            return h, shared, *(F.rms_norm(it, [HIDDEN], norm, 1e-3) for it in sums)

        executor, pooled = symfuse.group_context(group)._executor, []
        steps = [(0, "overlapped"), (4 * HIDDEN * 2 + 1, "sequential")]
        executor.comm.choices["matmul_all_reduce/ordinary"] = steps
        executor.observer = lambda _, call: pooled.append(
            call["x"].data_ptr() in executor.heap.pooled
        )
        compiled, sites = fused(run, compiler, matmuls=True)
        for rows, overlapped in (2, 3), (3, 1), (5, 0):
            shapes = (rows, 2, 16), (HIDDEN, 16), (rows, 2, HIDDEN), (HIDDEN,)
            inputs = [  # Their sums are exact.
                mine(ctx, per_rank(ctx, shape, seed=seed)).sign()
                for seed, shape in enumerate(shapes)
            ]
            for tensor in inputs[::2]:
                torch._dynamo.mark_dynamic(tensor, 0)
            before = calls(group)[0].get("matmul_all_reduce", 0)
            pooled.clear()
            results = compiled(*inputs)
            assert calls(group)[0]["matmul_all_reduce"] - before == overlapped and len(sites) == 2
            assert pooled[:2] == [rows == 5, False]
            for actual, expected in zip(results, run(*inputs), strict=True):
                assert_close(actual, expected)
        assert executor.stats()["matmul_all_reduce"]["paths"].keys() == {"overlapped"}


@pytest.mark.inductor
@pytest.mark.ranks(2)
@torch.no_grad()
def test_a_transformers_model_under_dtensor_is_fused(ctx):
    model, tokens = llama(), torch.randint(50, (2, 7))
    with symfuse_group(ctx) as group:
        compiled, _ = fused(tensor_parallel(model, group, ctx.device), "inductor")
        logits = compiled(tokens.to(ctx.device), use_cache=False).logits.cpu()
        assert calls(group) == ({"all_to_all": 8, "all_reduce_rmsnorm": 2, "all_gather": 1}, {})
    torch.testing.assert_close(logits, model(tokens).logits)
