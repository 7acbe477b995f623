"""Inputs and outputs for tests that run on every rank."""

import contextlib
import itertools
import time

import pytest
import torch
import torch.distributed as dist

from tests.tensors import JUNK, bits, junk, random


def on(ranks, *values, slow=False):
    """A parameter set that runs at one world size, or at a tuple of them."""
    sizes = ranks if isinstance(ranks, tuple) else (ranks,)
    return pytest.param(*values, marks=[pytest.mark.ranks(*sizes), *[pytest.mark.slow] * slow])


def spread(cases, over):
    """Deal parameter sets out to world sizes in turn: the full product would take too long."""
    return [
        on(size, *case) if type(case) is tuple else on(size, case)
        for size, case in zip(itertools.cycle(over), cases)
    ]


def per_rank(ctx, shape, dtype=torch.bfloat16, seed=0, make=random):
    """Every rank's input, on the CPU. Each rank makes them all, and so knows the right answer."""
    return [make(shape, dtype, seed * 100 + rank) for rank in range(ctx.world_size)]


def mine(ctx, tensors, heap=False):
    """A copy of this rank's tensor on its device."""
    return place(ctx, tensors[ctx.rank], heap)


def place(ctx, tensor, heap=False):
    """A contiguous copy on the device. Collective with `heap`, though shapes may differ."""
    return output(ctx, tensor, heap).copy_(tensor)


def output(ctx, like, heap=False):
    """A tensor of junk with the shape and dtype of `like`."""
    return _junk(ctx, like.numel(), like.dtype, heap).view(like.shape)


@contextlib.contextmanager
def guarded(ctx, like, heap=False, misaligned=False):
    """Like `output`, and checks on exit that the bytes on both sides of it were left alone."""
    margin = 256 + misaligned
    buffer = _junk(ctx, like.numel() + 2 * margin, like.dtype, heap)
    yield buffer[margin:-margin].view(like.shape)
    for side in (buffer[:margin], buffer[-margin:]):
        assert (bits(side).view(torch.uint8) == JUNK).all(), "wrote outside the output"


def paths(ctx, op):
    """How often each algorithm has served `op`."""
    return dict(ctx.stats().get(op, {}).get("paths", {}))


def delay(ctx, fraction=1.0):
    """Hold this rank's next call back by up to a few calls' worth of time."""
    if ctx.device.type == "cuda":
        torch.cuda._sleep(int(fraction * 400_000))
    else:
        time.sleep(fraction * 0.15)


def _junk(ctx, count, dtype, heap):
    if not heap:
        return junk((count,), dtype, ctx.device)
    most = torch.tensor(count)
    dist.all_reduce(most, dist.ReduceOp.MAX, ctx.group)
    room = ctx.empty((max(int(most), 1),), dtype=dtype)
    room.view(torch.uint8).fill_(JUNK)
    return room[:count]
