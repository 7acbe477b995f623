"""A kernel's first and last step: claiming its channel, and giving it back or reporting a fault."""

import triton
import triton.language as tl

from symfuse.runtime.device import layout
from symfuse.runtime.device.barrier import barrier
from symfuse.runtime.device.layout import Fault
from symfuse.runtime.device.link import Frame, Link, channel_words, healthy, with_fault
from symfuse.runtime.device.signals import inbox_words, withdraw_signal
from symfuse.runtime.device.target import await_stream, store_word

_FAILED_BEFORE = tl.constexpr(Fault.POISONED.value)
_OVERLAP = tl.constexpr(Fault.OVERLAP.value)
_BAD_VALUE = tl.constexpr(Fault.BAD_VALUE.value)


@triton.jit
def begin(frame: Frame) -> Link:
    """Start a program, and return its first link. Call it before any memory access.

    It claims the program's channel, whose state is in device memory, so graph replay advances it.
    """
    await_stream(frame.arch)
    own = channel_words(frame, frame.signal) + layout.STATE
    state = tl.atomic_or(own, layout.BUSY, sem="relaxed", scope="sys")
    flags = state.to(tl.int32)
    if frame.program.pools_channels:
        states, borrowed = _borrowed_states(frame)
        found = tl.atomic_or(states, layout.BUSY, borrowed, sem="relaxed", scope="sys")
        flags |= tl.max(tl.where(borrowed, found.to(tl.int32) & layout.BUSY, 0))

    epoch = (state >> 2).to(tl.int32) & layout.EPOCH_MASK
    link = Link(frame, epoch, (state >> 32).to(tl.uint32), tl.full((), 0, tl.int32), state)
    link = with_fault(link, flags & layout.FAILED != 0, _FAILED_BEFORE, 0)
    link = with_fault(link, flags & layout.BUSY != 0, _OVERLAP, 0)
    if frame.program.pools_channels:
        link = barrier(link)  # Peers have left the earlier calls that used the borrowed channels.
    return link


@triton.jit
def finish(link: Link) -> None:
    """End a program. Call it last in every program, with the latest link.

    It gives the channel back. After a fault, it fails the context and turns the results into NaN.
    """
    frame = link.frame
    if frame.program.pools_channels:
        link = barrier(
            link
        )  # Peers have read their staging buffers before a later call fills them.
    if healthy(link):
        tl.debug_barrier()  # No thread still reads this channel's staging buffers.
        if frame.program.pools_channels:
            states, borrowed = _borrowed_states(frame)
            tl.atomic_xor(states, layout.BUSY, borrowed, sem="relaxed", scope="sys")
        # Flipping just the bits that differ keeps a FAILED that another program has set since.
        state = (link.tag.to(tl.int64) << 32) | (link.epoch << 2)
        change = state ^ link.state ^ layout.BUSY
        own = channel_words(frame, frame.signal) + layout.STATE
        tl.atomic_xor(own, change, sem="relaxed", scope="sys")
    else:
        _report(link)
        _poison_results(frame)


@triton.jit
def reject_value(link: Link, condition: tl.tensor, value: tl.tensor) -> Link:
    """Fail if `condition`, with an error that names `value`, or another program's."""
    record = link.frame.status + link.frame.rank * (8 * layout.RECORD_WORDS)
    tl.store(record.to(tl.pointer_type(tl.int64)) + layout.BAD_VALUE, value, condition)
    return with_fault(link, condition, _BAD_VALUE, 0)


@triton.jit
def _borrowed_states(frame: Frame) -> tuple[tl.tensor, tl.tensor]:
    channel = tl.arange(0, layout.MAX_PROGRAMS)
    states = channel_words(frame, frame.signal) + channel * layout.CHANNEL_WORDS + layout.STATE
    return states, (channel > 0) & (channel < frame.channels)


@triton.jit
def _report(link: Link) -> None:
    """Stop this rank's later kernels, and post the first fault where hosts and peers see it."""
    frame = link.frame
    channels = frame.signal.to(tl.pointer_type(tl.int64))
    states = channels + tl.arange(0, layout.MAX_PROGRAMS) * layout.CHANNEL_WORDS + layout.STATE
    # A channel that had failed before sent no signal, and its peers may be unmapped. A bad value is
    # found between two waits, and the signal of the one that succeeded must stand.
    if (link.state & layout.FAILED == 0) & (link.verdict >> 8 != _BAD_VALUE):
        withdraw_signal(link)
    # The fence makes the withdrawal visible before anything that this rank writes next.
    tl.atomic_or(states, layout.FAILED, sem="acq_rel", scope="sys")

    if link.verdict >> 8 != _FAILED_BEFORE:  # Or else the status page already tells why.
        if tl.atomic_xchg(channels + layout.REPORTER, 1, sem="relaxed", scope="sys") == 0:
            heard = tl.load(inbox_words(link, frame.signal) + (link.verdict & 255), volatile=True)
            address = frame.status + frame.rank * (8 * layout.RECORD_WORDS)
            record = address.to(tl.pointer_type(tl.int64))
            tl.store(record + layout.OWN_SIGNATURE, frame.signature)
            tl.store(record + layout.PEER_SIGNATURE, heard)
            tl.debug_barrier()
            thread = tl.arange(0, frame.program.threads)
            verdict = link.verdict.to(tl.int64)
            store_word(
                record + layout.VERDICT + thread, verdict, thread == 0, "release", frame.arch
            )


@triton.jit
def _poison_results(frame: Frame) -> None:
    # Whole results, since a program that failed does not know which parts depended on it.
    tl.debug_barrier()  # After this program's own stores to them.
    index = tl.arange(0, 4 * frame.program.threads)
    for i in tl.static_range(len(frame.results)):
        result = frame.results[i]
        for start in range(0, result.nbytes, 4 * frame.program.threads):
            chunk = (result.address + start).to(tl.pointer_type(tl.uint8))
            count = tl.minimum(result.nbytes - start, 4 * frame.program.threads).to(tl.int32)
            tl.store(chunk + index, result.nan_byte.to(tl.uint8), index < count)
