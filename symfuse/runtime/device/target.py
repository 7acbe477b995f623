"""The few instructions that differ between targets. All synchronisation is at system scope."""

import time

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait, globaltimer

from symfuse.runtime.device.words import in_pairs

# On AMD, Triton 3.6 may drop the wait between a release's write-back and its atomic. 3.9 keeps it.
_MAY_DROP_WAIT = tl.constexpr(tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9))


def _host_clock_after_nap() -> int:
    time.sleep(0.001)  # Ranks may outnumber cores, and a waiting one should yield.
    return time.monotonic_ns()


# Only the interpreter calls it, but the compiler objects to any plain function that it sees.
_host_clock_after_nap.__triton_builtin__ = True  # type: ignore[attr-defined]


@triton.jit
def clock_ns(ARCH: tl.constexpr) -> tl.tensor:
    if ARCH.backend == "cuda":
        now = globaltimer()
    elif ARCH.backend == "hip":
        # Triton's own `memrealtime` waits on the vector counter, but this is a scalar load.
        ticks = tl.inline_asm_elementwise(
            "s_memrealtime $0\ns_waitcnt lgkmcnt(0)", "=s", [], tl.int64, is_pure=False, pack=1
        )
        now = ticks * ARCH.tick_ns
    else:
        now = tl.full((), _host_clock_after_nap(), tl.int64)
    return now


@triton.jit
def await_stream(ARCH: tl.constexpr) -> None:
    """Wait for the work queued before this kernel. No memory may be accessed earlier."""
    if ARCH.pdl:
        gdc_wait()


@triton.jit
def admit_next_kernel(ARCH: tl.constexpr) -> None:
    """Let the next kernel take its place on the GPU. It still waits for this one's end."""
    if ARCH.pdl:
        gdc_launch_dependents()


@triton.jit
def uniform(word: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """An int32 that all threads have alike, in a form from which NVIDIA's assembler can tell so.

    Behind a branch on any other loaded value it keeps no address in a warp's uniform registers.
    """
    if ARCH.backend == "cuda":
        shuffle: tl.constexpr = "shfl.sync.idx.b32 $0, $1, 0, 31, -1;"
        word = tl.inline_asm_elementwise(shuffle, "=r,r", [word], tl.int32, is_pure=False, pack=1)
    return word


@triton.jit
def rarely(STEP: tl.constexpr, args: tl.tuple, APART: tl.constexpr) -> tl.tuple:
    """`STEP(*args)`, on scalars. With `APART`, its code lies behind the kernel's, and only once.

    A decode kernel runs each instruction about once, and so waits for them to be fetched. Jumping
    over a rare step stalls that. A call takes registers, though, and on AMD scratch memory.
    """
    if APART:
        return _called(STEP, args)
    else:
        return STEP(*args)


@triton.jit(noinline=True)
def _called(STEP: tl.constexpr, args: tl.tuple) -> tl.tuple:
    tl.debug_barrier()  # Caller and callee both reduce through shared memory.
    results = STEP(*args)
    tl.debug_barrier()
    return results


@triton.jit
def drain_stores(ARCH: tl.constexpr) -> None:
    """On AMD a release waits for its own wave's stores only, so each wave waits for its own."""
    if ARCH.backend == "hip":
        tl.inline_asm_elementwise(
            "s_waitcnt vmcnt(0)", "=s,~{memory}", [], tl.int32, is_pure=False, pack=1
        )


@triton.jit
def store_word(
    pointers: tl.tensor, word: tl.tensor, mask: tl.tensor, SEM: tl.constexpr, ARCH: tl.constexpr
) -> None:
    """Atomic 64-bit stores, "release" or "relaxed"."""
    if ARCH.backend == "cuda":
        # A store rather than an exchange: it needs no answer, and PCIe peers lack atomics.
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st." + SEM + ".sys.global.b64 [$1], $2; }",
            "=r,l,l,r,~{memory}",
            [pointers, word, mask.to(tl.int32)],
            tl.int32,
            is_pure=False,
            pack=1,
        )
    else:
        BY_HAND: tl.constexpr = _MAY_DROP_WAIT and ARCH.backend == "hip" and SEM == "release"
        if BY_HAND:
            tl.inline_asm_elementwise(
                "buffer_wbl2 " + ARCH.scope_bits + "\ns_waitcnt vmcnt(0)",
                "=s,~{memory}",
                [],
                tl.int32,
                is_pure=False,
                pack=1,
            )
        tl.atomic_xchg(pointers, word, mask, sem="relaxed" if BY_HAND else SEM, scope="sys")


@triton.jit
def load_word(
    pointers: tl.tensor, mask: tl.tensor, SEM: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    """Atomic 64-bit loads, "acquire" or "relaxed". Masked words are zero."""
    if ARCH.backend == "cuda":
        word = tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p ld." + SEM + ".sys.global.b64 $0, [$1]; }",
            "=l,l,r,~{memory}",
            [pointers, mask.to(tl.int32)],
            tl.int64,
            is_pure=False,
            pack=1,
        )
    else:
        word = tl.atomic_add(pointers, 0, mask, sem=SEM, scope="sys")
    return tl.where(mask, word, 0)


@triton.jit
def store_packets(
    pointers: tl.tensor, packets: tl.tensor, mask: tl.tensor, ARCH: tl.constexpr
) -> None:
    """Store pairs of packets, with a pointer and a mask for each pair.

    Each packet is one relaxed atomic store.
    """
    even, odd = tl.split(in_pairs(packets))
    if ARCH.backend == "cuda":
        # PTX defines a vector access as one access per element: a pair may tear, a packet not.
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.b32 p, $4, 0; "
            "@p st.relaxed.sys.global.v2.b64 [$1], {$2, $3}; }",
            "=r,l,l,l,r,~{memory}",
            [pointers, even, odd, mask.to(tl.int32)],
            tl.int32,
            is_pure=False,
            pack=1,
        )
    elif ARCH.backend == "hip":
        # LLVM's "User Guide for AMDGPU Backend" has a table of code sequences for each memory
        # model. There `store atomic monotonic` at system scope is one `global_store`, with sc0 and
        # sc1 from gfx942 on, and no wait. `load_packets` is the matching `load atomic monotonic`.
        # A packet needs no more than that: its tag and payload are one aligned word, it publishes
        # no other memory, and signal memory is uncached, so the word lingers in no L2.
        # Triton's `.wt` is that store and then a wait, which would add a round trip to each step.
        tl.inline_asm_elementwise(
            "v_cmp_ne_u32_e64 $0, 0, $4\ns_and_saveexec_b64 $0, $0\n"
            + ("global_store_dwordx2 $1, $2, off " + ARCH.scope_bits + "\n")
            + ("global_store_dwordx2 $1, $3, off offset:8 " + ARCH.scope_bits + "\n")
            + "s_mov_b64 exec, $0",
            "=&s,v,v,v,v,~{scc},~{memory}",
            [pointers, even, odd, mask.to(tl.int32)],
            tl.int64,
            is_pure=False,
            pack=1,
        )
    else:
        store_word(pointers, even, mask, "relaxed", ARCH)
        store_word(pointers + 1, odd, mask, "relaxed", ARCH)


@triton.jit
def load_packets(
    pointers: tl.tensor, mask: tl.tensor, other: tl.tensor, ARCH: tl.constexpr
) -> tl.tensor:
    """Load packets afresh, each in one system-scope access."""
    if ARCH.backend == "hip":
        packets = tl.load(pointers, mask, other, cache_modifier=".cv")  # `volatile` gets dropped.
    else:
        packets = tl.load(pointers, mask, other, volatile=True)  # In PTX, that is relaxed.sys.
    return packets
