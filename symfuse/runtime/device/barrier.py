"""The barrier between a program and its peer programs on the other ranks."""

import triton
import triton.language as tl

from symfuse.runtime.device.link import Link, healthy
from symfuse.runtime.device.signals import (
    end_wait,
    is_waiting,
    keep_waiting,
    read_signals,
    send_signal,
    start_wait,
)
from symfuse.runtime.device.target import drain_stores


@triton.jit
def barrier(link: Link) -> Link:
    """Wait for the peer programs, and return the next link.

    It orders what this program did before against what its peer programs do after, and the reverse.
    It says nothing of other programs' work in this kernel. It does prove that each peer's earlier
    work on the stream has finished. It costs one trip and one fence.
    """
    if healthy(link):
        drain_stores(link.frame.arch)
        tl.debug_barrier()  # The release below then covers every thread's accesses.
        link = send_signal(link, "release")
        wait = start_wait()
        while is_waiting(wait):
            wait = keep_waiting(link, wait, read_signals(link, "acquire"))
        tl.debug_barrier()  # No thread goes on before the polling threads have acquired.
        link = end_wait(link, wait)
    return link
