"""The device-side primitives, for your own Triton kernels. Launch those with `Context.launch`.

A kernel's first parameter is `frame`. `frame.rank` is this rank, `len(frame.heaps)` is the world
size as a compile-time constant, and `frame.arch` is for `narrow`. Its other fields are private.

`begin` turns the frame into a `link`, which is opaque. Each primitive that waits takes the latest
link and returns the next. Call them from all threads of a program, and equally often on all ranks.
A program's peer programs are those with the same number on the other ranks.
"""

import triton
import triton.language as tl

from symfuse.runtime.device import addresses
from symfuse.runtime.device.barrier import barrier
from symfuse.runtime.device.floats import narrow, widen
from symfuse.runtime.device.lifecycle import begin, finish
from symfuse.runtime.device.link import Link, healthy
from symfuse.runtime.device.packets import exchange_packets
from symfuse.runtime.memory.heap import heaps_by_start

__all__ = [
    "barrier",
    "begin",
    "exchange_packets",
    "finish",
    "healthy",
    "narrow",
    "on_peer",
    "widen",
]


def _check_on_heap(link: Link, pointer: tl.tensor, peer: tl.tensor) -> None:
    heap = heaps_by_start[link.frame.heap.handle.data.item()].addresses
    is_own = (link.frame.rank == peer).handle.data.all()
    if not is_own and pointer.handle.data.min().item() not in heap:
        raise ValueError(
            "on_peer needs a pointer into the heap, where each peer has a counterpart: "
            "make that tensor with ctx.empty()"
        )


# Only the interpreter calls it, but the compiler objects to any plain function that it sees.
_check_on_heap.__triton_builtin__ = True  # type: ignore[attr-defined]


@triton.jit
def on_peer(link: Link, pointer: tl.tensor, peer: tl.tensor) -> tl.tensor:
    """Return rank `peer`'s counterpart of a 16-byte aligned pointer into this rank's heap.

    Add offsets afterwards, and use the result only while the link is `healthy`. On the CPU, a
    pointer that lies elsewhere gives an error. On a GPU nothing checks that.
    """
    if link.frame.arch.backend == "cpu":
        _check_on_heap(link, pointer, peer)
    return addresses.on_peer(link, pointer, peer)
