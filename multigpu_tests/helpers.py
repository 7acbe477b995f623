"""Inputs and outputs for tests that run on every rank."""

import contextlib

import pytest
import torch

from tests.tensors import JUNK, bits, junk, random


def on(ranks, *values):
    """A parameter set that runs at one world size, or at a tuple of them."""
    sizes = ranks if isinstance(ranks, tuple) else (ranks,)
    return pytest.param(*values, marks=pytest.mark.ranks(*sizes))


def per_rank(ctx, shape, dtype=torch.bfloat16, seed=0, make=random):
    """Every rank's input, on the CPU. Each rank makes them all, and so knows the right answer."""
    return [make(shape, dtype, seed * 100 + rank) for rank in range(ctx.world_size)]


def mine(ctx, tensors, heap=False):
    """A copy of this rank's tensor on its device."""
    return place(ctx, tensors[ctx.rank], heap)


def place(ctx, tensor, heap=False):
    """A copy on the device. Heap allocation is collective, so all ranks need the same shape."""
    if heap:
        return ctx.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
    return tensor.to(ctx.device, copy=True)


def output(ctx, like, heap=False):
    """A tensor of junk with the shape and dtype of `like`."""
    return place(ctx, junk(like.shape, like.dtype), heap)


@contextlib.contextmanager
def guarded(ctx, like, heap=False, misaligned=False):
    """Like `output`, and checks on exit that the bytes on both sides of it were left alone."""
    margin = 256 + misaligned
    buffer = place(ctx, junk((like.numel() + 2 * margin,), like.dtype), heap)
    yield buffer[margin:-margin].view(like.shape)
    for side in (buffer[:margin], buffer[-margin:]):
        assert (bits(side).view(torch.uint8) == JUNK).all(), "wrote outside the output"


def paths(ctx, op):
    """How often each algorithm has served `op`."""
    return dict(ctx.stats().get(op, {}).get("paths", {}))
