"""The device-side primitives, for your own kernels. Launch those with `Context.launch`."""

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
