"""Waits that are finer than a barrier: for some of the ranks, and for this kernel's own programs.

Programs share work through counters, which are 64-bit words of local memory that start at zero.
A program that has drawn a ticket must finish that work without a wait. Then whoever waits for it
waits for a program that is running, however few are resident and in whatever order they run.
"""

import triton
import triton.language as tl

from symfuse.runtime.device.link import Link, healthy
from symfuse.runtime.device.signals import (
    WAITING,
    Wait,
    is_waiting,
    keep_waiting,
    read_signals,
    send_signal,
    start_wait,
)
from symfuse.runtime.device.target import drain_stores, load_word


@triton.jit
def announce(link: Link) -> Link:
    """Tell the peer programs that this rank's earlier work on the stream has finished.

    `await_ranks` must have heard every rank before this program's next barrier.
    """
    if healthy(link):
        link = send_signal(link, "release")
    return link


@triton.jit
def await_ranks(link: Link, first: tl.tensor, last: tl.tensor) -> Link:
    """Wait until the ranks from `first` to `last` have announced themselves."""
    if healthy(link):
        rank = tl.arange(0, link.frame.program.threads)
        wait = start_wait()
        while is_waiting(wait):
            verdicts = tl.where((rank >= first) & (rank <= last), read_signals(link, "acquire"), 0)
            wait = keep_waiting(link, wait, verdicts)
        link = _resume(link, wait)
    return link


@triton.jit
def draw_ticket(counter: tl.tensor) -> tl.tensor:
    """The next number, the same in every thread. It orders no memory."""
    return tl.atomic_add(counter, 1, sem="relaxed", scope="gpu").to(tl.int32)


@triton.jit
def count_done(link: Link, counter: tl.tensor) -> None:
    """Add one, and publish this program's stores to those that see the new count."""
    drain_stores(link.frame.arch)
    tl.debug_barrier()  # The release below then covers every thread's stores.
    tl.atomic_add(counter, 1, sem="release", scope="gpu")


@triton.jit
def await_count(link: Link, counter: tl.tensor, goal: tl.tensor) -> Link:
    """Wait for `goal` calls of `count_done`, whose tickets must all have been drawn."""
    if healthy(link):
        thread = tl.arange(0, link.frame.program.threads)
        wait = start_wait()
        while is_waiting(wait):
            done = load_word(counter + thread, thread == 0, "acquire", link.frame.arch)
            verdict = WAITING + link.frame.rank.to(tl.int32)
            wait = keep_waiting(link, wait, tl.where((thread == 0) & (done < goal), verdict, 0))
        link = _resume(link, wait)
    return link


@triton.jit
def _resume(link: Link, wait: Wait) -> Link:
    # Unlike `end_wait`, this admits no next kernel: a peer program may still need an SM.
    tl.debug_barrier()  # No thread goes on before the polling threads have acquired.
    return Link(link.frame, link.epoch, link.tag, wait.verdict, link.state)
