"""Signals, and the one bounded wait that both primitives use.

A channel's signals alternate between two inboxes. A peer sends signal `n + 2` only after hearing
this rank's `n + 1`, which follows this rank's reading of `n`. So a signal stays in place until it
is read, however far its sender runs ahead, and can be matched by equality, signature included.

Every decision comes from a reduction over one element per thread. A plain scalar load or clock
read could differ between warps, and split the program at its next block barrier.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from symfuse.runtime.device import layout
from symfuse.runtime.device.layout import Fault
from symfuse.runtime.device.link import Link, channel_words, pick
from symfuse.runtime.device.target import admit_next_kernel, clock_ns, load_word, rarely, store_word
from symfuse.runtime.device.words import in_pairs

WAITING = tl.constexpr(Fault.WAITING << 8)
_POISONED = tl.constexpr(Fault.POISONED << 8)
_TIMEOUT = tl.constexpr(Fault.TIMEOUT << 8)
_ABSENT = tl.constexpr(Fault.ABSENT << 8)
_MISMATCH = tl.constexpr(Fault.MISMATCH << 8)

# The status page is host memory. Frequent reads hold up the fences of the programs waited for.
_LOOK_EVERY_NS = tl.constexpr(20_000_000)


class Wait(NamedTuple):
    verdict: tl.tensor
    polls: tl.tensor
    since_ns: tl.tensor
    looked_ns: tl.tensor
    """When it last looked at the deadline and the status page."""


@triton.jit
def inbox_words(link: Link, signal: tl.tensor) -> tl.tensor:
    """The inbox for this epoch, in the signal memory at `signal`."""
    return channel_words(link.frame, signal) + layout.INBOXES + (link.epoch & 1) * layout.MAX_RANKS


@triton.jit
def _peers(link: Link) -> tuple[tl.tensor, tl.tensor]:
    """Thread `i` deals with rank `i`: the threads, and which of them have a peer."""
    thread = tl.arange(0, link.frame.program.threads)
    return thread, (thread < len(link.frame.heaps)) & (thread != link.frame.rank)


@triton.jit
def _signal_word(link: Link) -> tl.tensor:
    return (link.epoch.to(tl.int64) << layout.EPOCH_SHIFT) | link.frame.signature


@triton.jit
def _post(link: Link, word: tl.tensor, SEM: tl.constexpr) -> None:
    thread, is_peer = _peers(link)
    inboxes = inbox_words(link, pick(link.frame.signals, thread))
    store_word(inboxes + link.frame.rank, word, is_peer, SEM, link.frame.arch)


@triton.jit
def send_signal(link: Link, SEM: tl.constexpr) -> Link:
    """Start the next epoch, and tell every peer."""
    link = Link(
        link.frame, (link.epoch + 1) & layout.EPOCH_MASK, link.tag, link.verdict, link.state
    )
    _post(link, _signal_word(link), SEM)
    return link


@triton.jit
def withdraw_signal(link: Link) -> None:
    """After a failed wait: a late peer must not pass a barrier that this rank has left."""
    _post(link, _signal_word(link) | layout.WITHDRAWN, "relaxed")


@triton.jit
def read_signals(link: Link, SEM: tl.constexpr) -> tl.tensor:
    """For each thread, zero if its peer's signal is in, or else the verdict on that peer."""
    thread, is_peer = _peers(link)
    heard = load_word(inbox_words(link, link.frame.signal) + thread, is_peer, SEM, link.frame.arch)
    fault = tl.where(heard >> layout.EPOCH_SHIFT == link.epoch, _MISMATCH, WAITING)
    return tl.where(is_peer & (heard != _signal_word(link)), fault + thread, 0)


@triton.jit
def start_wait() -> Wait:
    never = tl.full((), 0, tl.int64)
    return Wait(tl.full((), WAITING, tl.int32), tl.full((), 0, tl.int32), never, never)


@triton.jit
def is_waiting(wait: Wait) -> tl.tensor:
    return wait.verdict & ~255 == WAITING


@triton.jit
def _worst(verdicts: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """`tl.max`, in which the warps' results cross shared memory once rather than twice."""
    if ARCH.backend == "cuda" and verdicts.shape[0] > 32:
        verdicts = tl.max(tl.reshape(verdicts, (verdicts.shape[0] // 32, 32)), axis=1)
        for _ in tl.static_range(5):
            if verdicts.shape[0] > 1:
                first, second = tl.split(in_pairs(verdicts))
                verdicts = tl.maximum(first, second)
    return tl.max(verdicts)


@triton.jit
def keep_waiting(link: Link, wait: Wait, verdicts: tl.tensor, APART: tl.constexpr = False) -> Wait:
    """Fold in one poll's verdicts, and now and then see whether waiting is still worth it.

    `APART` is as for `rarely`.
    """
    PERIOD: tl.constexpr = 1 if link.frame.arch.backend == "cpu" else 256
    verdict, polls = _worst(verdicts, link.frame.arch), wait.polls + 1
    since, looked = wait.since_ns, wait.looked_ns
    if (verdict & ~255 == WAITING) & (polls % PERIOD == 0):
        verdict, since, looked = rarely(_look_up, (link, verdict, since, looked), APART)
    return Wait(verdict, polls, since, looked)


@triton.jit
def _look_up(link: Link, verdict: tl.tensor, since: tl.tensor, looked: tl.tensor) -> tl.tuple:
    """At the clock, and if it is time, at the status page."""
    now = tl.max(tl.zeros_like(_peers(link)[0]) + clock_ns(link.frame.arch))
    since, looked = tl.where(since == 0, now, since), tl.where(looked == 0, now, looked)
    if now - looked > _LOOK_EVERY_NS:
        verdict, looked = tl.max(_read_status(link, verdict, now - since)), now
    return verdict, since, looked


@triton.jit
def _read_status(link: Link, verdict: tl.tensor, waited_ns: tl.tensor) -> tl.tensor:
    """For each thread, `verdict` or the graver one that its rank's record calls for."""
    frame = link.frame
    thread, is_peer = _peers(link)
    record = (frame.status + thread * (8 * layout.RECORD_WORDS)).to(tl.pointer_type(tl.int64))
    extra_ns = load_word(record + layout.EXTRA_NS, thread == frame.rank, "relaxed", frame.arch)
    late = waited_ns > frame.timeout_ns + tl.sum(extra_ns)  # As a scalar it spares registers.
    verdicts = tl.where(late, verdict - WAITING + _TIMEOUT, verdict)

    failed = load_word(record + layout.VERDICT, thread < len(frame.heaps), "relaxed", frame.arch)
    refused = load_word(record + layout.REFUSED, is_peer, "relaxed", frame.arch)
    closed = load_word(record + layout.CLOSED, is_peer, "acquire", frame.arch)

    count, first = frame.signature >> layout.COUNT_SHIFT, refused >> 24
    in_run = (count - first) & layout.COUNT_MASK <= (refused - first) & layout.COUNT_MASK
    gone = (closed != 0) | ((refused != 0) & in_run)
    # The peer may have signalled and then closed since the last poll, so look once more.
    absent = gone & (read_signals(link, "relaxed") != 0)
    posted = tl.where(absent, _ABSENT + thread, tl.where(failed != 0, _POISONED, 0))
    return tl.maximum(verdicts, posted)


@triton.jit
def end_wait(link: Link, wait: Wait) -> Link:
    # Every peer program has started, so the next kernel cannot take its place.
    admit_next_kernel(link.frame.arch)
    return Link(link.frame, link.epoch, link.tag, wait.verdict, link.state)
