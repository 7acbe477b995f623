"""Dispatch and combine build for every listed GPU, with wide accesses and no spills."""

import pytest
import torch

import symfuse
from tests.comms.test_compile import GPUS, HIDDEN, check_assembly, fp8
from tests.offline import offline_context


def build(arch, world_size, quant):
    x = torch.empty(2, HIDDEN, dtype=torch.bfloat16)
    ids, weights = torch.empty(2, 8, dtype=torch.int64), torch.empty(2, 8)
    with offline_context(arch, world_size) as (ctx, built):
        sizes = {"num_experts": 32 * world_size, "max_tokens": 2}
        sent = symfuse.dispatch(x, ids, weights, ctx, quant=quant, **sizes)
        y = torch.empty(sent.tokens.shape, dtype=x.dtype)
        symfuse.combine(y, sent.handle, ctx, residual=x)
    turns, *collective = built
    assert turns.spilled == 0
    for kernel in collective:
        check_assembly(kernel, arch)


@pytest.mark.parametrize("arch", GPUS)
def test_plain_tokens(arch):
    build(arch, 8 if arch == "sm_90" else 2, None)


def test_fp8_tokens():
    build("sm_90", 8, fp8("sm_90", "fp8_per_group"))
