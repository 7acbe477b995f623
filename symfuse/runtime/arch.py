"""The supported architectures, and what each can do."""

from dataclasses import dataclass
from functools import cache
from typing import Literal

import torch

from symfuse.runtime.constant import Constant
from symfuse.runtime.errors import UnsupportedDeviceError

DeviceLike = torch.device | str | int | None


@dataclass(frozen=True, eq=False, repr=False)
class Arch(Constant):
    name: str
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

    def __repr__(self) -> str:
        return self.name


_OCP, _FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz

ARCHITECTURES = {
    arch.name: arch
    for arch in (
        Arch("sm_80", "cuda", 32, None, 300, 163),
        Arch("sm_89", "cuda", 32, _OCP, 32, 99, converts_e4m3=True),
        Arch("sm_90", "cuda", 32, _OCP, 450, 227, converts_e4m3=True, pdl=True),
        Arch("sm_100", "cuda", 32, _OCP, 900, 227, converts_e4m3=True, pdl=True),
        Arch("gfx942", "hip", 64, _FNUZ, 448, 64),
        Arch("gfx950", "hip", 64, _OCP, 538, 160),
        Arch("cpu", "cpu", 32, _OCP, 10, 0),
    )
}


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
        raise UnsupportedDeviceError(f"{device} does not exist: PyTorch sees {count} GPUs")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


@cache
def arch_of(device: torch.device) -> Arch:
    """The table entry of a resolved device."""
    if device.type != "cuda":
        name = device.type
    else:
        gpu = torch.cuda.get_device_properties(device)
        name = gpu.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    if name not in ARCHITECTURES:
        raise UnsupportedDeviceError(
            f"device {device} is {name}; symfuse supports {', '.join(ARCHITECTURES)}"
        )
    return ARCHITECTURES[name]
