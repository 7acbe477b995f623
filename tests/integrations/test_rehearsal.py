"""After an engine's warm-up at one batch size, no other needs a new kernel."""

import os
import random
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import triton

import symfuse
from symfuse.api.run import run
from symfuse.fused.moe.to_ranks import DispatchToRanks
from symfuse.integrations.serving.rehearsal import Rehearsal
from symfuse.runtime.launch import compiler, kernels
from symfuse.runtime.launch.background import Background
from symfuse.runtime.launch.parameters import flatten
from tests.offline import offline_context

HIDDEN, MOST = 2560, 600


def forward(ctx, rows, norms, rng):
    """The calls of tensor parallelism, and those of data-parallel attention."""
    x, residual = torch.empty(2, rows, HIDDEN, dtype=torch.bfloat16)
    quant = symfuse.Quant("fp8_per_group", layout="column_major")
    symfuse.all_reduce(x, ctx)
    symfuse.all_reduce_rmsnorm(x, norms[0], ctx, residual=residual, residual_out=residual)
    symfuse.all_reduce_rmsnorm(x, norms[1], ctx, residual=residual, quant=quant, keep_normed=True)
    symfuse.all_gather(torch.empty(rows, 4096, dtype=x.dtype), ctx, dim=-1)
    symfuse.all_gather(x.view(-1), ctx)
    sizes = [rows, *(rng.randint(1, MOST) for _ in range(ctx.world_size - 1))]
    symfuse.all_gather(torch.empty(rows, 6, dtype=torch.int32), ctx, sizes=sizes)
    symfuse.all_gather(torch.empty(rows, dtype=torch.int32), ctx, sizes=sizes)
    symfuse.reduce_scatter(torch.empty(sum(sizes), HIDDEN, dtype=x.dtype), ctx, sizes=sizes)


@contextmanager
def noting_kernels(world_size):
    """A context, the kernels that it would build, and the start of a background compilation."""
    built = set()

    def note(kernel, args, constants, arch, threads):
        built.add((kernel, threads, flatten(args, [], []), *constants.items()))

    with (
        offline_context("sm_90", world_size) as (ctx, _),
        mock.patch.object(kernels, "build", note),
        mock.patch.object(Background, "start") as start,
    ):
        yield ctx, built, start


@pytest.mark.parametrize("world_size", [2, 8, pytest.param(3, marks=pytest.mark.slow)])
def test_no_batch_needs_another_kernel(world_size):
    rng = random.Random(0)
    with noting_kernels(world_size) as (ctx, built, start):
        norms, rehearsal = torch.empty(2, HIDDEN, dtype=torch.bfloat16), Rehearsal(ctx, MOST)
        for _ in range(2):
            forward(ctx, 64, norms, rng)
        rehearsal.finish()
        loaded = set(built)
        assert rehearsal.fused_sites == 2
        assert start.call_count == -(-len(loaded) // world_size)  # This rank's share.
        for rows in [*range(1, 40), *rng.sample(range(40, MOST), 60), MOST]:
            forward(ctx, rows, norms, rng)
    assert built == loaded and 10 < len(loaded) < 50


def moe_layers(ctx, rows, norm, rng):
    """As the vLLM plugin runs them, with expert parallelism and with tensor parallelism."""
    x, residual = torch.empty(2, rows, HIDDEN, dtype=torch.bfloat16)
    ids, weights = torch.empty(rows, 6, dtype=torch.int32), torch.empty(rows, 6)
    tokens = {"x": x, "topk_ids": ids, "topk_weights": weights, "scales": []}
    sizes = {"num_experts": 16, "max_tokens": rng.randint(max(rows, 1), MOST // 4)}
    (y, *_), handle = run(DispatchToRanks, ctx, **tokens, **sizes)
    symfuse.combine(y[None], handle, ctx, out=torch.empty_like(x))
    if rows:
        y = torch.empty(6 * rows, HIDDEN, dtype=x.dtype)
        options = {"shared_output": x, "residual": residual}
        symfuse.moe_all_reduce_rmsnorm(y, ids, weights, norm, ctx, **options)


@pytest.mark.parametrize("world_size", [2, pytest.param(8, marks=pytest.mark.slow)])
def test_no_batch_of_an_moe_model_needs_another_kernel(world_size):
    rng = random.Random(0)
    with noting_kernels(world_size) as (ctx, built, _):
        norm = torch.empty(HIDDEN, dtype=torch.bfloat16)
        rehearsal = Rehearsal(ctx, MOST // 4)
        moe_layers(ctx, MOST // 4, norm, rng)
        warmed_up = set(built)
        rehearsal.finish()
        loaded = set(built)
        for rows in [*range(20), *rng.sample(range(20, MOST // 4), 10)]:
            moe_layers(ctx, rows, norm, rng)
    assert warmed_up < loaded == built and rehearsal.fused_sites == 1


def test_a_bad_call_gets_its_own_error():
    with offline_context("sm_90", 2) as (ctx, _):
        Rehearsal(ctx, MOST)
        with pytest.raises(TypeError, match="x must be a tensor"):
            symfuse.all_reduce([1.0], ctx)
        with pytest.raises(TypeError, match="meta"):
            symfuse.all_reduce_rmsnorm(torch.ones(1, 8), torch.ones(8, device="meta"), ctx)


@pytest.mark.tooling
def test_a_child_fills_the_cache_that_was_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "_cache_folder", None)
    with triton.knobs.cache.scope(), offline_context("sm_90", 2) as (ctx, _):
        triton.knobs.cache.dir = str(tmp_path / "kept")
        compiler.keep_cache_folder()
        triton.knobs.cache.dir = str(tmp_path / "inductors")
        rehearsal, x = Rehearsal(ctx, 1), torch.ones(1, 8)
        rehearsal._observe(symfuse.api.collectives.AllReduce, {"x": x})
        [child] = rehearsal._background._children
        os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
        binaries = [*tmp_path.rglob("*.cubin")]
        rehearsal.finish()
        assert triton.knobs.cache.dir == str(tmp_path / "inductors")
    assert [*tmp_path.rglob("*.cubin")] == binaries == [*tmp_path.glob("kept/*/*.cubin")] != []
    with pytest.raises(ChildProcessError):
        os.waitpid(child, os.WNOHANG)
