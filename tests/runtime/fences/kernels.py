"""The kernels whose fences are checked: a probe for each primitive, and some of the library's.

In a probe, plain accesses lie on both sides of the primitive, so no other fence can stand in for
one of its own.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl

import symfuse
from symfuse.api.run import run
from symfuse.fused.moe.to_ranks import DispatchToRanks
from symfuse.runtime.arch import arch_named
from symfuse.runtime.device.barrier import barrier
from symfuse.runtime.device.lifecycle import begin, finish
from symfuse.runtime.device.link import Frame, Link, Program, Result, with_fault
from symfuse.runtime.device.packets import exchange_packets
from symfuse.runtime.device.progress import (
    announce,
    await_count,
    await_ranks,
    count_done,
    draw_ticket,
)
from symfuse.runtime.device.siblings import share_with_siblings
from symfuse.runtime.launch import kernels
from symfuse.runtime.launch.parameters import Pointer
from tests.offline import Built, offline_context

THREADS = 256


@triton.jit
def _link(frame, number):
    """A link of which the compiler knows nothing, without the code of `begin`."""
    link = Link(frame, number.to(tl.int32), number.to(tl.uint32), tl.full((), 0, tl.int32), number)
    return with_fault(link, number < 0, 1, 0)


@triton.jit
def _work(frame, data):
    thread = tl.arange(0, frame.program.threads)
    tl.store(data + thread, tl.load(data + frame.program.threads + thread))


@triton.jit
def _barrier_probe(frame, data, number):
    _work(frame, data)
    barrier(_link(frame, number))
    _work(frame, data)


@triton.jit
def _ranks_probe(frame, data, number):
    _work(frame, data)
    await_ranks(announce(_link(frame, number)), 0, number)
    _work(frame, data)


@triton.jit
def _counters_probe(frame, data, number):
    link = _link(frame, number)
    _work(frame, data + draw_ticket(data))
    count_done(link, data + 1)
    await_count(link, data + 1, number)
    _work(frame, data)


@triton.jit
def _channel_probe(frame, data, number):
    link = begin(frame)
    _work(frame, data)
    finish(link)


@triton.jit
def _siblings_probe(frame, data, number):
    _, values = share_with_siblings(_link(frame, number), number.to(tl.int32), 2, 0)
    tl.store(data + tl.arange(0, values.shape[0]), values)


@triton.jit
def _packets_probe(frame, data, number):
    places, counts = data + tl.arange(0, frame.program.threads), (number, number)
    block = tl.load(places)
    _, received = exchange_packets(_link(frame, number), (block, block), counts, counts)
    tl.store(places, received[0] + received[1])


def _probe(kernel, pools_channels=False):
    def build(arch):
        frame = Frame(*[0] * len(Frame._fields))._replace(
            heaps=(0, 0),
            signals=(0, 0),
            results=(Result(0, 0, 0),),
            arch=arch_named(arch),
            program=Program(THREADS, pools_channels),
        )
        args = frame, Pointer(0, torch.int64), 0
        return Built(kernels.build(kernel, args, {}, frame.arch, THREADS)).assembly

    return build


def _library(call):
    def build(arch):
        with offline_context(arch, 2) as (ctx, built):
            call(ctx)
        return [kernel.assembly for kernel in built if "lifecycle.py" in kernel.assembly][-1]

    return build


def _dispatch(layout):
    def call(ctx):
        x, ids = torch.empty(2, 256), torch.empty(2, 2, dtype=torch.int64)
        symfuse.dispatch(x, ids, ids.float(), ctx, num_experts=4, max_tokens=2, layout=layout)

    return call


def _dispatch_to_ranks(ctx):
    x, ids = torch.empty(2, 256), torch.empty(2, 2, dtype=torch.int64)
    tokens = {"x": x, "topk_ids": ids, "topk_weights": ids.float(), "scales": []}
    run(DispatchToRanks, ctx, **tokens, num_experts=4, max_tokens=2)


def _all_reduce(algorithm):
    def call(ctx):
        x, out = (ctx.empty((2, 1024), torch.bfloat16) for _ in range(2))
        symfuse.all_reduce(x, ctx, out=out, algorithm=algorithm)

    return call


def _norm(ctx):
    x, weight = torch.empty(2, 7168, dtype=torch.bfloat16), torch.empty(7168, dtype=torch.bfloat16)
    symfuse.all_reduce_rmsnorm(x, weight, ctx, algorithm="packets")


def _gemm(ctx):
    x, weight = (torch.empty(rows, 256, dtype=torch.bfloat16) for rows in (16, 256))
    symfuse.all_gather_matmul(x, weight, ctx, algorithm="overlapped")


class Kernel(NamedTuple):
    build: Callable[[str], str]
    """Compiles it for an architecture, and gives the assembly."""
    protocols: str
    """The groups of rules that must find their steps in it. Every rule must hold in any case."""


_ALWAYS = "words, status page, channel, fault"

KERNELS = {
    "barrier probe": Kernel(_probe(_barrier_probe), "barrier, words, status page"),
    "ranks probe": Kernel(_probe(_ranks_probe), "ranks"),
    "counters probe": Kernel(_probe(_counters_probe), "counters"),
    "channel probe": Kernel(_probe(_channel_probe), "channel, fault"),
    "siblings probe": Kernel(_probe(_siblings_probe), "words, call"),
    "packets probe": Kernel(_probe(_packets_probe), "packets, barrier, call"),
    "pooling probe": Kernel(_probe(_channel_probe, pools_channels=True), "barrier, channel"),
    "packed dispatch": Kernel(_library(_dispatch("packed")), f"packing, dispatch, {_ALWAYS}"),
    "padded dispatch": Kernel(_library(_dispatch("padded")), f"dispatch, barrier, {_ALWAYS}"),
    # It leaves no NaN, so one of the rules for a fault has nothing to apply to.
    "dispatch to ranks": Kernel(
        _library(_dispatch_to_ranks), "barrier, words, status page, channel"
    ),
    "direct all_reduce": Kernel(_library(_all_reduce("direct")), f"barrier, {_ALWAYS}"),
    "streamed all_reduce": Kernel(_library(_all_reduce("streamed")), f"barrier, {_ALWAYS}"),
    "packets all_reduce": Kernel(_library(_all_reduce("packets")), f"packets, {_ALWAYS}"),
    "packets norm": Kernel(_library(_norm), f"packets, {_ALWAYS}"),
    "all_gather_matmul": Kernel(_library(_gemm), f"ranks, counters, barrier, {_ALWAYS}"),
}
