"""Reduce-scatter + residual + RMSNorm + fp8 + all-gather in one kernel, checked against PyTorch.

Run it with: symfuse run -n 2 examples/fused_norm.py
"""

import functools

import torch
import torch.nn.functional as F

import symfuse

ROWS, HIDDEN, EPS = 16, 7168, 1e-6

with symfuse.init() as ctx:
    # Every rank draws all the data, so that it can work out the right answer alone.
    torch.manual_seed(0)
    partials = torch.randn(ctx.world_size, ROWS, HIDDEN).to(ctx.device, torch.bfloat16)
    residual = torch.randn(ROWS, HIDDEN).to(ctx.device, torch.bfloat16)
    weight = torch.randn(HIDDEN).to(ctx.device, torch.bfloat16)
    mine = slice(*symfuse.shard_range(ROWS, ctx.world_size, ctx.rank))
    # The oldest GPUs have no fp8.
    quant = "fp8_per_token" if symfuse.is_supported(ctx.device, "fp8_per_token") else None

    result = symfuse.reduce_scatter_rmsnorm(
        partials[ctx.rank], weight, ctx, residual=residual[mine], eps=EPS, quant=quant, gather=True
    )
    ctx.synchronize()

    total = functools.reduce(torch.add, partials.float())  # in rank order, as the kernel adds
    hidden = total.bfloat16() + residual
    expected = F.rms_norm(hidden.float(), (HIDDEN,), weight.float(), EPS)
    actual = result.values.float() * (1.0 if result.scales is None else result.scales)

    assert torch.equal(result.residual, hidden[mine])
    # Half a step of bf16 and half a step of fp8, whose subnormals set the absolute bound.
    tolerance = 2**-8 + (2**-4 if quant else 2**-16)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=1e-4)

    if ctx.rank == 0:
        print(
            f"{ctx.world_size} ranks on {ctx.device.type}: [{ROWS}, {HIDDEN}] bf16 -> "
            f"{quant or 'bf16'} matches PyTorch, "
            f"relative error {(actual - expected).norm() / expected.norm():.3f}"
        )
