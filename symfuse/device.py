"""The device-side primitives, for your own Triton kernels. Launch those with `Context.launch`.

A kernel's first parameter is `frame`. `frame.rank` is this rank, `len(frame.heaps)` is the world
size as a compile-time constant, and `frame.arch` is for `narrow`. Its other fields are private.

`begin` turns the frame into a `link`, which is opaque. Each primitive that waits takes the latest
link and returns the next. Call them from all threads of a program, and equally often on all ranks.
A program's peer programs are those with the same number on the other ranks.
"""

from symfuse.runtime.device.addresses import on_peer
from symfuse.runtime.device.barrier import barrier
from symfuse.runtime.device.floats import narrow, widen
from symfuse.runtime.device.lifecycle import begin, finish
from symfuse.runtime.device.link import healthy
from symfuse.runtime.device.packets import exchange_packets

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
