"""What NVML and AMD SMI say of one GPU's links."""

import ctypes
from collections import Counter
from contextlib import ExitStack, suppress
from ctypes import byref, c_char, c_uint, c_void_p
from typing import Any, NamedTuple

import torch

from symfuse.runtime.errors import SymfuseError

_MOST_NVLINKS = 36
_NVLINK_TO_GPU, _NVLINK_TO_CPU = 0, 1
_XGMI = 2


class Ports(NamedTuple):
    """Bandwidths are one way, and zero where there is no such link or its speed is unknown."""

    address: str
    """On the PCI bus."""
    pcie_gbps: float
    switch_gbps: float
    direct_kind: str
    direct_gbps: dict[str, float]
    """By the address of the GPU at the other end."""


def ports_of(device: torch.device) -> Ports:
    gpu: Any = torch.cuda.get_device_properties(device)
    address = _address(gpu.pci_domain_id, gpu.pci_bus_id, gpu.pci_device_id)
    if torch.version.hip:
        return _from_amd_smi(address)
    # From the data sheets. NVML's numbers for NVLink's versions differ between drivers.
    nvlink_gbps = 50 if gpu.major >= 10 else 14 if (gpu.major, gpu.minor) == (8, 6) else 25
    return _from_nvml(address, nvlink_gbps)


def _address(domain: int, bus: int, device: int) -> str:
    return f"{domain:04x}:{bus:02x}:{device:02x}.0"


def _pcie_gbps(generation: int, lanes: int) -> float:
    """A lane of PCIe 3 carries 1 GB/s, and each generation doubles that."""
    return lanes * 2.0 ** (generation - 3) if generation else 0


class _PciInfo(ctypes.Structure):
    _fields_ = (
        ("legacy_name", c_char * 16),
        *((name, c_uint) for name in ("domain", "bus", "device", "device_id", "subsystem_id")),
        ("name", c_char * 32),
    )


def _nvml() -> ctypes.CDLL:
    """It comes with the driver, whereas its Python package does not come with PyTorch."""
    return ctypes.CDLL("libnvidia-ml.so.1")


def _from_nvml(address: str, nvlink_gbps: float) -> Ports:
    nvml, gpu = _nvml(), c_void_p()

    def call(name: str, *args: object) -> None:
        if status := getattr(nvml, name)(*args):
            raise SymfuseError(f"{name} failed with NVML's error {status}")

    def number(name: str, *args: object) -> int | None:
        """None for what this GPU does not have."""
        result = c_uint()
        return None if getattr(nvml, name)(gpu, *args, byref(result)) else result.value

    call("nvmlInit_v2")  # NVML counts its users.
    with ExitStack() as end:
        end.callback(nvml.nvmlShutdown)
        call("nvmlDeviceGetHandleByPciBusId_v2", address.encode(), byref(gpu))
        switched, direct = 0, Counter[str]()
        for link in range(_MOST_NVLINKS):
            if not number("nvmlDeviceGetNvLinkState", link):
                continue
            remote = number("nvmlDeviceGetNvLinkRemoteDeviceType", link)
            if remote == _NVLINK_TO_GPU:
                call("nvmlDeviceGetNvLinkRemotePciInfo_v2", gpu, link, byref(pci := _PciInfo()))
                direct[_address(pci.domain, pci.bus, pci.device)] += 1
            elif remote != _NVLINK_TO_CPU:  # A virtual machine may hide its switches.
                switched += 1
        # An idle GPU drops to a lower generation, but keeps its lanes.
        generation = number("nvmlDeviceGetMaxPcieLinkGeneration")
        lanes = number("nvmlDeviceGetCurrPcieLinkWidth")
    bridges = {peer: count * nvlink_gbps for peer, count in direct.items()}
    pcie = _pcie_gbps(generation or 0, lanes or 0)
    return Ports(address, pcie, switched * nvlink_gbps, "NVLink", bridges)


def _from_amd_smi(address: str) -> Ports:
    import amdsmi  # type: ignore[import-not-found]  # ROCm has it, and PyTorch uses it too.

    amdsmi.amdsmi_init()  # PyTorch never shuts it down, and so neither may this.
    gpu, direct, pcie = amdsmi.amdsmi_get_processor_handle_from_bdf(address), {}, 0.0
    for peer in amdsmi.amdsmi_get_processor_handles():
        if (other := amdsmi.amdsmi_get_gpu_device_bdf(peer)) == address:
            continue
        if amdsmi.amdsmi_topo_get_link_type(gpu, peer)["type"] == _XGMI:
            direct[other] = 0.0  # The driver knows the speed of one hop only.
            with suppress(amdsmi.AmdSmiException):
                megabytes = amdsmi.amdsmi_get_minmax_bandwidth_between_processors(gpu, peer)
                direct[other] = megabytes["max_bandwidth"] / 1e3
    with suppress(amdsmi.AmdSmiException, TypeError):  # A virtual machine may give "N/A".
        facts = amdsmi.amdsmi_get_pcie_info(gpu)["pcie_static"]
        pcie = _pcie_gbps(facts["pcie_interface_version"], facts["max_pcie_width"])
    return Ports(address, pcie, 0, "xGMI", direct)
