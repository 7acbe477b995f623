"""The packet exchange: data that announces itself, in one trip and with no fence.

A packet is one 64-bit access: 4 bytes of payload under a 4-byte tag. Rounds alternate between
two buffers, which hold nothing but packets. Each round also sends a signal to every peer and
hears one from each, with or without payload. So before this program writes a buffer again, two
rounds on, every peer has begun the round between, and has finished reading it.
"""

import triton
import triton.language as tl

from symfuse.runtime import layout
from symfuse.runtime.device.barrier import barrier
from symfuse.runtime.device.link import Link, healthy, lane_of, pick, pointer_at
from symfuse.runtime.device.reduce import reduce_blocks
from symfuse.runtime.device.signals import (
    WAITING,
    end_wait,
    is_waiting,
    keep_waiting,
    read_signals,
    send_signal,
    start_wait,
)
from symfuse.runtime.device.target import load_packets, store_packets
from symfuse.runtime.device.words import from_words, to_words


@triton.jit
def exchange_packets(
    link: Link,
    blocks: tl.tuple,
    send_counts: tl.tuple,
    receive_counts: tl.tuple,
    OP: tl.constexpr = None,
) -> tuple[Link, tl.tuple | tl.tensor]:
    """Send `blocks[p]` to each rank `p`, and return the block that each rank sent to this one.

    Only the first `send_counts[p]` elements travel, and `receive_counts[p]` must be what rank
    `p` sends. Blocks are 1-D, and hold from 8 bytes per thread up to 16 KiB. With `OP`, the result
    is their reduction, which takes far fewer registers than the blocks themselves.
    """
    frame = link.frame
    DTYPE: tl.constexpr = blocks[0].dtype
    words = [to_words(block) for block in blocks]
    COUNT: tl.constexpr = words[0].shape[0]
    # With fewer, threads would hold copies of a packet, and only one copy would be checked.
    tl.static_assert(COUNT >= 2 * frame.program.threads, "a packet block needs 8 bytes per thread")
    tl.static_assert(COUNT <= layout.PACKET_SLOT_WORDS, "a packet block holds at most 16 KiB")

    nothing = tl.zeros(blocks[0].shape, DTYPE)
    if OP is None:
        result = [nothing for _ in blocks]
    else:
        result = nothing
    if healthy(link):
        link = Link(frame, link.epoch, link.tag + 1, link.verdict, link.state)
        for peer in tl.static_range(len(blocks)):
            packets = (link.tag.to(tl.int64) << 32) | words[peer].to(tl.int64)
            slot = _slot(link, frame.signals[peer], link.tag, frame.rank)
            store_packets(slot, packets, _pairs(link, peer, send_counts, DTYPE), frame.arch)
        link = send_signal(link, "relaxed")

        own, wait = pick(words, frame.rank), start_wait()
        while is_waiting(wait):
            verdicts = read_signals(link, "relaxed")
            received, missing = _collect(link, own, receive_counts, DTYPE)
            if OP is None:
                result = received
            else:
                result = reduce_blocks(received, OP, frame.arch)
            wait = keep_waiting(link, wait, tl.maximum(verdicts, missing))
        tl.debug_barrier()  # Every thread has its packets before the next signal frees them.
        link = end_wait(link, wait)
    if link.tag == layout.LAST_TAG:
        link = _restart_tags(link)
    return link, result


@triton.jit
def _slot(link: Link, signal: tl.tensor, tag: tl.tensor, source: tl.tensor) -> tl.tensor:
    slot = (lane_of(link.frame) * 2 + (tag & 1)) * len(link.frame.heaps) + source
    return pointer_at(signal + 8 * (layout.PACKETS + slot * layout.PACKET_SLOT_WORDS), tl.int64)


@triton.jit
def _pairs(link: Link, PEER: tl.constexpr, counts: tl.tuple, DTYPE: tl.constexpr) -> tl.tensor:
    """Packets travel in pairs, which make 16-byte accesses. This rank's own block stays put."""
    PER_PAIR: tl.constexpr = 64 // DTYPE.primitive_bitwidth
    return tl.where(link.frame.rank == PEER, 0, tl.cdiv(counts[PEER].to(tl.int32), PER_PAIR))


@triton.jit
def _collect(
    link: Link, own: tl.tensor, counts: tl.tuple, DTYPE: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    """One look at every peer's packets: their payload, and a verdict for each thread."""
    frame = link.frame
    COUNT: tl.constexpr = own.shape[0]
    index = tl.arange(0, COUNT)
    missing = tl.zeros((COUNT,), tl.int32)
    received: tl.tuple = ()
    for peer in tl.static_range(len(frame.heaps)):
        due = index < 2 * _pairs(link, peer, counts, DTYPE)
        packets = load_packets(_slot(link, frame.signal, link.tag, peer) + index, due, frame.arch)
        missing = tl.where(
            due & ((packets >> 32).to(tl.uint32) != link.tag), WAITING + peer, missing
        )
        received += (from_words(tl.where(frame.rank == peer, own, packets.to(tl.uint32)), DTYPE),)
    by_thread = tl.reshape(
        missing, (COUNT // (2 * frame.program.threads), frame.program.threads, 2)
    )
    return received, tl.max(tl.max(by_thread, axis=2), axis=0)


@triton.jit
def _restart_tags(link: Link) -> Link:
    """Before tags repeat, wipe the old packets that could pass for new ones."""
    frame = link.frame
    link = barrier(link)  # No peer is still writing here.
    buffers = _slot(link, frame.signal, 0, 0)
    STEP: tl.constexpr = 2 * frame.program.threads
    size = tl.where(healthy(link), 2 * len(frame.heaps) * layout.PACKET_SLOT_WORDS, 0)
    for start in range(0, size, STEP):
        tl.store(buffers + start + tl.arange(0, STEP), 0)
    link = barrier(link)  # No peer writes here before the wipe is done.
    return Link(frame, link.epoch, tl.zeros_like(link.tag), link.verdict, link.state)
