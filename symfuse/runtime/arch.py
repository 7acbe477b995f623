"""The supported architectures, and what each can do."""

import subprocess
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

import torch

from symfuse.runtime import advice
from symfuse.runtime.constant import Constant
from symfuse.runtime.errors import UnsupportedDeviceError

DeviceLike = torch.device | str | int | None


@dataclass(frozen=True, eq=False, repr=False)
class Arch(Constant):
    name: str
    """The compiler's target. One that starts with "compute_" is PTX, which the driver compiles."""
    backend: Literal["cuda", "hip", "cpu"]
    warp_size: int
    fp8: torch.dtype | None
    """The e4m3 that its matrix units read."""
    link_gbps: float
    """One-way bandwidth to the peers, from the data sheet of the usual server."""
    shared_kib: int
    """The most shared memory that one program may have."""
    converts_e4m3: bool = False
    """Whether kernels round to e4m3fn with one instruction, rather than in software."""
    pdl: bool = False
    """Whether a kernel can be set up while the one before it still runs."""
    sm_count: int = 1
    """Ranks may differ in it. What they must agree on follows from their `programs` instead."""
    matrix_units: Literal["mma", "wgmma", "tcgen05", "mfma", None] = None
    """The instructions that multiply a large tile."""
    tma: bool = False
    """Whether large tiles load through a tensor descriptor."""
    scope_bits: str = ""
    """On AMD, what gives a store or a write-back system scope. gfx90a needs nothing."""
    tick_ns: int = 1
    """The period of the clock that deadlines read."""
    coarse_heap: bool = False
    """Whether the heap cannot be fine-grained, because float atomics would be lost there."""

    def __repr__(self) -> str:
        return self.name

    def __setstate__(self, state: dict[str, object]) -> None:
        """Earlier pickles have fewer fields."""
        listed = ARCHITECTURES.get(str(state["name"]))
        self.__dict__.update(vars(listed) if listed else {}, **state)


_OCP, _FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz

_AMPERE = Arch("sm_80", "cuda", 32, None, 300, 163, sm_count=108, matrix_units="mma")
_ADA = replace(_AMPERE, name="sm_89", fp8=_OCP, converts_e4m3=True, link_gbps=32, shared_kib=99)
_HOPPER = replace(_ADA, name="sm_90", link_gbps=450, shared_kib=227, pdl=True)
_BLACKWELL = replace(_HOPPER, name="sm_100", link_gbps=900, sm_count=148, matrix_units="tcgen05")
_CDNA2 = Arch("gfx90a", "hip", 64, None, 150, 64, matrix_units="mfma")
_CDNA3 = replace(_CDNA2, name="gfx942", fp8=_FNUZ, link_gbps=448, scope_bits="sc0 sc1", tick_ns=10)

ARCHITECTURES = {
    arch.name: arch
    for arch in (
        _AMPERE,
        replace(_AMPERE, name="sm_86", link_gbps=32, shared_kib=99, sm_count=72),
        replace(_AMPERE, name="sm_87", link_gbps=32, sm_count=16),
        replace(_ADA, sm_count=142),
        replace(_HOPPER, sm_count=132, matrix_units="wgmma", tma=True),
        _BLACKWELL,
        replace(_BLACKWELL, name="sm_103"),
        replace(_ADA, name="sm_120", link_gbps=64, sm_count=188, pdl=True),
        replace(_ADA, name="sm_121", link_gbps=64, sm_count=48, pdl=True),
        replace(_CDNA2, sm_count=110, tick_ns=40, coarse_heap=True),
        replace(_CDNA3, sm_count=304),
        replace(_CDNA3, name="gfx950", fp8=_OCP, link_gbps=538, shared_kib=160, sm_count=256),
        Arch("cpu", "cpu", 32, _OCP, 10, 0),
    )
}
"""The targets that every supported Triton has, each with the sizes of its usual GPU."""

_CAPABILITIES = range(80, 130)
_LAST_PORTABLE = 89
"""From sm_90 on, Triton's PTX is for one chip alone."""


@cache
def arch_named(name: str) -> Arch:
    """The table's entry. An unlisted NVIDIA GPU is served as the listed one before it."""
    if name in ARCHITECTURES:
        return ARCHITECTURES[name]
    capability = int(name[3:]) if name.startswith("sm_") else 0
    if capability not in _CAPABILITIES:
        # No code for one AMD chip runs on another, so there a family is of no use.
        others = ", ".join(name for name in ARCHITECTURES if not name.startswith("sm_"))
        raise UnsupportedDeviceError(
            f"{name}; symfuse supports sm_80 to sm_129, {others}. Use such a GPU, or device='cpu'"
        )
    family = _listed_up_to(capability)
    if _triton_targets(capability):
        return replace(family, name=name)
    portable = _listed_up_to(min(capability, _LAST_PORTABLE)).name.replace("sm", "compute")
    return replace(family, name=portable, pdl=False, matrix_units="mma", tma=False)


def _listed_up_to(capability: int) -> Arch:
    names = (f"sm_{older}" for older in range(capability, 0, -1))
    return next(ARCHITECTURES[name] for name in names if name in ARCHITECTURES)


def _triton_targets(capability: int) -> bool:
    """Its assembler tells. To try a kernel instead could end the process inside LLVM."""
    from triton.backends.nvidia.compiler import get_ptxas, sm_arch_from_capability

    command = [get_ptxas(capability).path, "--help"]
    usage = subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
    return f"'{sm_arch_from_capability(capability)}'" in usage


def resolve_device(device: DeviceLike) -> torch.device:
    """`device` with its index filled in. None is the current GPU if there is one, else the CPU."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"{device!r} is not a device: {error}") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise UnsupportedDeviceError(f"symfuse runs on CUDA, ROCm and the CPU, not on {device}")
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise UnsupportedDeviceError(
            f"{device} does not exist: PyTorch sees {count} GPUs. {advice.NO_GPU}"
        )
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


@cache
def arch_of(device: torch.device) -> Arch:
    """The architecture of a resolved device, with the sizes that the device itself reports."""
    try:
        if device.type != "cuda":
            return arch_named(device.type)
        gpu = torch.cuda.get_device_properties(device)
        if torch.version.hip:
            arch, shared = arch_named(gpu.gcnArchName.split(":")[0]), "shared_memory_per_block"
        else:
            arch, shared = arch_named(f"sm_{gpu.major}{gpu.minor}"), "shared_memory_per_block_optin"
    except UnsupportedDeviceError as error:
        raise UnsupportedDeviceError(f"device {device} is {error}") from None
    # Which properties there are differs between builds of PyTorch.
    shared_kib = getattr(gpu, shared, 0) >> 10 or arch.shared_kib
    return _sized(arch, shared_kib, getattr(gpu, "multi_processor_count", arch.sm_count))


@cache
def _sized(arch: Arch, shared_kib: int, sm_count: int) -> Arch:
    """Architectures compare by identity, so GPUs that are alike get the same object."""
    if (shared_kib, sm_count) == (arch.shared_kib, arch.sm_count):
        return arch
    return replace(arch, shared_kib=shared_kib, sm_count=sm_count)
