"""The compiled kernels have the fences that the protocols need, and lose none unnoticed."""

from functools import cache

import pytest
import triton

from symfuse.runtime.arch import ARCHITECTURES
from tests.offline import EVERY_GPU, FAMILIES, case
from tests.runtime.fences.assembly import Assembly
from tests.runtime.fences.kernels import KERNELS
from tests.runtime.fences.mutants import MUTANTS
from tests.runtime.fences.rules import FRESH_SIGNAL, breaches, unused

OLD_TRITON = triton.__version__.startswith("3.6.")

# These have every fence between them, so they are all that a mutant is tried on.
CORE = [name for name in KERNELS if name.endswith("probe")] + ["packed dispatch"]
QUICK_KERNELS = {("sm_90", "direct all_reduce"), ("gfx942", "all_gather_matmul")}
QUICK_MUTANTS = {"barrier-acquire_to_relaxed-1", "barrier-no_debug_barrier-1"}

BY_HAND = (
    "store_word-SEM_to_relaxed-2",
    "store_word-release_to_relaxed-1",
    "store_word-no_waitcnt-1",
    "store_word-no_scope_bits-1",
)
PACKET_SCOPES = ("store_packets-no_scope_bits-1", "store_packets-no_scope_bits-2")

# The mutants that must compile to the very same instructions, by backend or architecture.
WITHOUT_EFFECT = {
    "cuda": {
        # Their code is for AMD.
        "barrier-no_drain_stores-1",
        "count_done-no_drain_stores-1",
        "drain_stores-no_waitcnt-1",
        "load_packets-cv_to_default-1",
        "load_word-SEM_to_relaxed-2",
        "load_word-sys_to_gpu-2",
        "store_word-SEM_to_relaxed-3",
        *BY_HAND,
        "store_word-sys_to_gpu-2",
        *PACKET_SCOPES,
    },
    "hip": {
        # Their code is for NVIDIA.
        "_called-no_debug_barrier-1",
        "_called-no_debug_barrier-2",
        "load_packets-no_volatile-1",
        "load_word-SEM_to_relaxed-1",
        "load_word-sys_to_gpu-1",
        "store_packets-sys_to_gpu-1",
        "store_word-SEM_to_relaxed-1",
        "store_word-sys_to_gpu-1",
        # A release is written by hand under Triton 3.6, and is Triton's own under 3.9.
        *(["store_word-SEM_to_relaxed-3"] if OLD_TRITON else BY_HAND),
        # A relaxed atomic is the same instruction for a workgroup as for the GPU.
        "draw_ticket-gpu_to_cta-1",
        # Triton 3.6 drops it anyway.
        *["_report-no_volatile-1"] * OLD_TRITON,
    },
    "gfx90a": {
        # Its relaxed atomics are the same at every scope.
        "begin-sys_to_gpu-1",
        "begin-sys_to_gpu-2",
        "finish-sys_to_gpu-1",
        "finish-sys_to_gpu-2",
        "_report-sys_to_gpu-2",
        *["store_word-sys_to_gpu-2"] * OLD_TRITON,
        # It has no scope bits.
        *PACKET_SCOPES,
        "store_word-no_scope_bits-1",
    },
}


@cache
def compiled(arch, kernel):
    return Assembly(KERNELS[kernel].build(arch))


@pytest.mark.parametrize(
    ("arch", "kernel"),
    [
        case(arch, name, quick=(arch in FAMILIES and name in CORE) or (arch, name) in QUICK_KERNELS)
        for arch in EVERY_GPU
        for name in KERNELS
    ],
)
def test_the_fences_are_in_place(arch, kernel):
    assembly, groups = compiled(arch, kernel), set(KERNELS[kernel].protocols.split(", "))
    if assembly.is_amd:
        groups -= {"call"}  # There every function is inlined.
    found = breaches(assembly)
    if assembly.is_amd and OLD_TRITON:
        found.pop(FRESH_SIGNAL, None)  # It drops `volatile`, but AMD's signals are uncached.
    assert found == {}
    assert unused(assembly, groups) == []


@pytest.mark.parametrize(
    ("arch", "mutant"),
    [
        case(arch, mutant, id=f"{arch}-{mutant.name}", quick=mutant.name in QUICK_MUTANTS)
        for arch in FAMILIES
        for mutant in MUTANTS
    ],
)
def test_each_weakened_fence_is_found(arch, mutant):
    targets = arch, ARCHITECTURES[arch].backend
    without_effect = any(mutant.name in WITHOUT_EFFECT.get(target, ()) for target in targets)
    for kernel in CORE:
        original = compiled(arch, kernel)
        if not original.has(mutant.function):
            continue
        with mutant.applied():
            weakened = Assembly(KERNELS[kernel].build(arch))
        if without_effect:
            assert weakened.instructions == original.instructions
        elif new := (found := breaches(weakened)).keys() - breaches(original).keys():
            print(*(f"{kernel}: {rule}: {found[rule]}" for rule in sorted(new)), sep="\n")  # -rP
            return
    assert without_effect, "every rule still holds"


def test_the_lists_name_mutants_that_exist():
    names = [mutant.name for mutant in MUTANTS]
    assert len(set(names)) == len(names)
    assert QUICK_MUTANTS.union(*WITHOUT_EFFECT.values()) <= set(names)
