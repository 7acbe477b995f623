"""The AITER adapter's context and collectives, used as an AITER program would."""

import pytest
import torch

from multigpu_tests.helpers import output, per_rank, place
from symfuse.integrations import aiter
from tests import reference
from tests.tensors import assert_same_bits, random

pytestmark = [pytest.mark.tooling, pytest.mark.ranks(2)]

M, N = 4, 96


def iris_context(ctx):
    if ctx.device.type == "cpu" and torch.cuda.is_available():
        pytest.skip("an IrisCommContext takes a GPU if there is one")
    return aiter.IrisCommContext(aiter.calculate_heap_size(M, N, torch.bfloat16))


def test_collectives(ctx):
    xs = per_rank(ctx, (M, N))
    with iris_context(ctx) as iris:
        assert (iris.cur_rank, iris.num_ranks, iris.is_initialized) == (ctx.rank, 2, True)
        x, ones = iris.iris_ctx.zeros((M, N), dtype=torch.bfloat16), iris.iris_ctx.ones(2, 3)
        assert not x.any() and ones.tolist() == [[1] * 3] * 2
        offset = x.data_ptr() - iris.get_heap_bases().tolist()[ctx.rank]
        assert offset == iris.context._executor.comm.heap.offset_of(x)
        x.copy_(xs[ctx.rank])
        iris.iris_ctx.barrier()
        shard = aiter.reduce_scatter(x, iris, block_m=32)
        assert_same_bits(aiter.all_gather(shard, iris), reference.reduce(xs))

        with pytest.raises(ValueError, match="x has 3"):
            aiter.reduce_scatter(x[:3], iris)
        for arguments, message in [
            ({"quant_mode": "fp4_per_token"}, "quant_mode must be"),
            ({"quant_mode": "fp8_per_token", "fp8_out": x[:2].char()}, "e4m3"),
            ({"norm_buffer": x.float()}, "norm_buffer has shape"),
        ]:
            with pytest.raises(ValueError, match=message):
                aiter.reduce_scatter_rmsnorm_quant_all_gather(x, x[0], ctx=iris, **arguments)
    assert not iris.is_initialized
    with pytest.raises(RuntimeError, match="`with` block"):
        aiter.all_gather(shard, iris)
    with pytest.raises(ValueError, match="ctx must be"):
        aiter.all_gather(shard)


@pytest.mark.parametrize(
    ("quant_mode", "gather", "buffers"),
    [
        ("none", True, False),
        ("none", False, True),
        ("fp8_per_token", True, True),
        ("fp8_per_token", False, False),
    ],
)
def test_the_fused_operation(ctx, quant_mode, gather, buffers):
    xs, gamma, own = per_rank(ctx, (M, N)), random((N,)), slice(2 * ctx.rank, 2 * ctx.rank + 2)
    normed, total = reference.rmsnorm(reference.reduce(xs), gamma, eps=1e-5)
    values, scales = reference.quantize(normed, reference.Format("fp8_per_token"))
    quantised = quant_mode != "none"
    expected = {
        "rs_buffer": total[own],
        "norm_buffer": normed[own].float(),
        "fp8_out": values[own] if quantised else None,
        "gather_out": (values if quantised else normed) if gather else None,
    }
    given = {name: output(ctx, t) for name, t in expected.items() if buffers and t is not None}
    with iris_context(ctx) as iris:
        inputs = place(ctx, xs[ctx.rank]), place(ctx, gamma), 1e-5, iris, quant_mode, gather
        results = aiter.reduce_scatter_rmsnorm_quant_all_gather(
            *inputs, **given, return_scales=True
        )
    for name, buffer in given.items():
        assert_same_bits(buffer, expected[name])
    wanted = [None if quantised else expected["norm_buffer"], *list(expected.values())[2:]]
    wanted.append((scales if gather else scales[own]) if quantised else None)
    for result, tensor in zip(results, wanted, strict=True):
        assert (result is None) == (tensor is None)
        if tensor is not None:
            assert_same_bits(result, tensor)
