"""Sharing one number among *siblings*: neighbouring programs of one rank that split a row.

A word carries its own "full" bit, so it needs no fence. Its reader empties it again. A kernel
uses each of the two slots at most once, so the kernel's end orders that before the next write.

The interpreter runs programs one after another, so there a program has no siblings.
"""

import triton
import triton.language as tl

from symfuse.runtime.device import layout
from symfuse.runtime.device.link import Link, channel_words, healthy
from symfuse.runtime.device.signals import WAITING, end_wait, is_waiting, keep_waiting, start_wait
from symfuse.runtime.device.target import load_word, store_word

_FULL = tl.constexpr(1 << 32)


@triton.jit
def share_with_siblings(
    link: Link, value: tl.tensor, COUNT: tl.constexpr, SLOT: tl.constexpr
) -> tuple[Link, tl.tensor]:
    """The 32-bit `value` of each of `COUNT` siblings, in their order and followed by zeros."""
    frame = link.frame
    tl.static_assert(COUNT <= layout.MAX_SIBLINGS and not frame.program.pools_channels)
    thread, own = tl.arange(0, frame.program.threads), tl.program_id(0) % COUNT
    sibling = tl.arange(0, layout.MAX_SIBLINGS)
    exists, words = thread < COUNT, tl.zeros_like(sibling).to(tl.int64)
    if healthy(link):
        slot = channel_words(frame, frame.signal) + layout.SIBLINGS + SLOT * layout.MAX_SIBLINGS
        word = value.to(tl.uint32, bitcast=True).to(tl.int64) | _FULL
        theirs = slot + (thread - own) * layout.CHANNEL_WORDS
        store_word(theirs + own, word, exists, "relaxed", frame.arch)
        wait = start_wait()
        while is_waiting(wait):
            # One thread reads each word and hands it to the others, so all of them see the same.
            words = tl.gather(load_word(slot + thread, exists, "relaxed", frame.arch), sibling, 0)
            missing = (sibling < COUNT) & (words == 0)
            verdicts = tl.where(missing, WAITING + frame.rank.to(tl.int32), 0)
            wait = keep_waiting(link, wait, verdicts, frame.arch.backend == "cuda")
        store_word(slot + thread, tl.zeros_like(thread).to(tl.int64), exists, "relaxed", frame.arch)
        link = end_wait(link, wait)
    return link, words.to(tl.uint32).to(value.dtype, bitcast=True)
