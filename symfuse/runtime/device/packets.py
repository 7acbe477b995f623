"""The packet exchange: data that announces itself, in one trip and with no fence.

A packet is one 64-bit access: 4 bytes of payload under a 4-byte tag. Rounds alternate between
two buffers, which hold nothing but packets. Each round also sends a signal to every peer and
hears one from each, with or without payload. So before this program writes a buffer again, two
rounds on, every peer has begun the round between, and has finished reading it.
"""

import triton
import triton.language as tl

from symfuse.runtime.device import layout
from symfuse.runtime.device.barrier import barrier
from symfuse.runtime.device.link import Link, channel_of, healthy, pick, pointer_at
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
from symfuse.runtime.device.target import load_packets, rarely, store_packets
from symfuse.runtime.device.teams import from_teams, step_index, team_ranks, to_teams
from symfuse.runtime.device.words import from_words, in_pairs, to_words


@triton.jit
def exchange(
    link: Link, steps: tl.tuple, sent: tl.tensor, due: tl.tensor, ROOM: tl.constexpr = 4
) -> tuple[Link, tl.tuple]:
    """Each team sends the first `sent` elements of its block to its rank, and gets `due` from it.

    What arrives replaces the start of the block. This rank's own block stays as it is. With up to
    `ROOM` steps, the kernel's registers leave room for a call.
    """
    frame, words = link.frame, [to_words(step) for step in steps]
    STEP: tl.constexpr = words[0].shape[1]
    APART: tl.constexpr = frame.arch.backend == "cuda" and len(words) <= ROOM
    # Otherwise threads would hold copies of a packet, and only one copy's tag would be checked.
    tl.static_assert(words[0].shape[0] * STEP == 2 * frame.program.threads)
    tl.static_assert(len(words) * STEP <= layout.PACKET_SLOT_WORDS, "a block holds at most 16 KiB")
    if healthy(link):
        link = Link(frame, link.epoch, link.tag + 1, link.verdict, link.state)
        packets = [(link.tag.to(tl.int64) << 32) | payload.to(tl.int64) for payload in words]
        _send(link, packets, _pairs(link, sent, steps[0].dtype))
        link = send_signal(link, "relaxed")

        wait = start_wait()
        while is_waiting(wait):
            verdicts = read_signals(link, "relaxed")
            packets, missing = _look(link, packets, _pairs(link, due, steps[0].dtype))
            wait = keep_waiting(link, wait, tl.maximum(verdicts, missing), APART)
        tl.debug_barrier()  # Every thread has its packets before the next signal frees them.
        link, words = end_wait(link, wait), [arrived.to(tl.uint32) for arrived in packets]
    if link.tag == layout.LAST_TAG:
        epoch, verdict = rarely(_restart_tags, (link,), APART)
        link = Link(frame, epoch, tl.zeros_like(link.tag), verdict, link.state)
    return link, [from_words(step, steps[0].dtype) for step in words]


@triton.jit
def exchange_and_reduce(
    link: Link,
    steps: tl.tuple,
    sent: tl.tensor,
    due: tl.tensor,
    OP: tl.constexpr,
    ROOM: tl.constexpr = 4,
) -> tuple[Link, tl.tensor]:
    """The reduction of the blocks that `exchange` brings."""
    link, terms = exchange(link, steps, sent, due, ROOM)
    return link, reduce_blocks(from_teams(link.frame, terms), OP, link.frame.arch)


@triton.jit
def exchange_packets(
    link: Link,
    blocks: tl.tuple,
    send_counts: tl.tuple,
    receive_counts: tl.tuple,
    OP: tl.constexpr = None,
) -> tuple[Link, tl.tuple | tl.tensor]:
    """Send a block to each peer program, and receive one from each, in one trip with no fence.

    This is the LL (low-latency) protocol. It needs no heap tensor, and orders no other memory.

    Args:
        link: The latest link.
        blocks: A block for each rank. They are 1-D and alike, of 2, 4, 8 or 16 KiB.
        send_counts: For each rank, how many of its block's first elements travel.
        receive_counts: For each rank, the count that it sends to this one.
        OP: `"sum"`, `"avg"`, `"min"` or `"max"`, to reduce the blocks that arrive. That runs in
            rank order, and rounds once.

    Returns:
        The next link, and a block from each rank or with `OP` their reduction. A peer's block is
        zero beyond its count, and all blocks are zero after a fault.
    """
    frame, ranks = link.frame, team_ranks(link.frame)
    WORDS: tl.constexpr = to_words(blocks[0]).shape[0]
    tl.static_assert(WORDS >= 2 * frame.program.threads, "this packet block is too short: pad it")
    sent, due = pick(send_counts, ranks), pick(receive_counts, ranks)
    link, steps = exchange(link, to_teams(frame, blocks), sent, due)
    arrived, index = from_teams(frame, steps), tl.arange(0, blocks[0].shape[0])
    received: tl.tuple = ()
    for rank in tl.static_range(len(blocks)):
        valid = healthy(link) & ((index < receive_counts[rank]) | (frame.rank == rank))
        received += (tl.where(valid, arrived[rank], tl.zeros_like(arrived[rank])),)
    if OP is None:
        return link, received
    else:
        return link, reduce_blocks(received, OP, frame.arch)


@triton.jit
def _buffer(link: Link, signal: tl.tensor, tag: tl.tensor) -> tl.tensor:
    """This program's packet buffer for `tag`, which has a slot for each source."""
    first = (channel_of(link.frame) * 2 + (tag & 1)) * len(link.frame.heaps)
    return pointer_at(signal + 8 * (layout.PACKETS + first * layout.PACKET_SLOT_WORDS), tl.int64)


@triton.jit
def _pairs(link: Link, counts: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Packets travel in pairs, which make 16-byte accesses."""
    PER_PAIR: tl.constexpr = 64 // DTYPE.primitive_bitwidth
    is_own = team_ranks(link.frame) == link.frame.rank
    return tl.where(is_own, 0, tl.cdiv(counts.to(tl.int32), PER_PAIR))


@triton.jit
def _send(link: Link, packets: tl.tuple, pairs: tl.tensor) -> None:
    frame, pair = link.frame, step_index(link.frame, tl.uint64)
    buffers = _buffer(link, pick(frame.signals, tl.ravel(team_ranks(frame))), link.tag)
    slots = buffers[:, None] + frame.rank * layout.PACKET_SLOT_WORDS + 2 * pair
    for i in tl.static_range(len(packets)):
        done = i * pair.shape[1]
        store_packets(slots + 2 * done, packets[i], pair < pairs - done, frame.arch)


@triton.jit
def _look(link: Link, packets: tl.tuple, pairs: tl.tensor) -> tuple[tl.tuple, tl.tensor]:
    """One look at the packets that are due, and a verdict for each thread.

    The others stay as this rank made them, so their tags are right already.
    """
    frame, index = link.frame, step_index(link.frame, tl.uint32)
    buffer = _buffer(link, frame.signal, link.tag)
    slots = buffer + team_ranks(frame) * layout.PACKET_SLOT_WORDS + index
    seen: tl.tuple = ()
    stale = tl.zeros(slots.shape, tl.uint32)
    for i in tl.static_range(len(packets)):
        done = i * index.shape[1]
        seen += (load_packets(slots + done, index < 2 * pairs - done, packets[i], frame.arch),)
        stale |= (seen[i] >> 32).to(tl.uint32) ^ link.tag
    first, second = tl.split(in_pairs(stale))
    return seen, tl.ravel(tl.where(first | second != 0, WAITING + team_ranks(frame), 0))


@triton.jit
def _restart_tags(link: Link) -> tuple[tl.tensor, tl.tensor]:
    """Before tags repeat, wipe the old packets that could pass for new ones.

    It gives the link's new epoch and verdict.
    """
    frame = link.frame
    buffers = _buffer(link, frame.signal, 0)
    link = barrier(link)  # No peer is still writing here.
    STEP: tl.constexpr = 2 * frame.program.threads
    # Nothing after a fault. With a choice of two sizes, the compiler would unroll it all.
    size = (1 - link.verdict) * 2 * len(frame.heaps) * layout.PACKET_SLOT_WORDS
    for start in range(0, size, STEP):
        tl.store(buffers + start + tl.arange(0, STEP), 0)
    link = barrier(link)  # No peer writes here before the wipe is done.
    return link.epoch, link.verdict
