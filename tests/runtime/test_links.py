"""From what the drivers say of made-up machines to the bandwidth that the cost model takes."""

import ctypes
import json
import shutil
import subprocess
import sys
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from symfuse.comms.cost import Cost
from symfuse.runtime.startup import links, smi
from symfuse.runtime.startup.links import Links
from symfuse.runtime.startup.smi import Ports
from tests.offline import offline_context

# The GPUs on buses 1 and 2 have a bridge of 12 links. Bus 3 has switches, one of them hidden, and
# a link that is down. Bus 4 has no NVLink.
NVML = """
#include <stdio.h>
typedef struct { char legacy[16]; unsigned domain, bus, device, id, subsystem; char name[32]; } Pci;
#define BUS ((size_t)gpu - 0x7f0000000000)
#define LINKS (BUS < 3 ? 12 : BUS == 3 ? 19 : 0)
int users;
int nvmlInit_v2(void) { return !++users; }
int nvmlShutdown(void) { return !users--; }
int nvmlDeviceGetHandleByPciBusId_v2(const char *name, void **gpu) {
  unsigned bus = 0;
  sscanf(name, "0000:%x:00.0", &bus);
  *gpu = (char *)0x7f0000000000 + bus;
  return bus < 5 ? 0 : 6;
}
int nvmlDeviceGetNvLinkState(void *gpu, unsigned link, unsigned *up) {
  *up = link != 18;
  return link < LINKS ? 0 : 3;
}
int nvmlDeviceGetNvLinkRemoteDeviceType(void *gpu, unsigned link, unsigned *type) {
  *type = BUS < 3 ? 0 : link ? 2 : 255;
  return 0;
}
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void *gpu, unsigned link, Pci *pci) {
  *pci = (Pci){.bus = 3 - BUS};
  return 0;
}
int nvmlDeviceGetMaxPcieLinkGeneration(void *gpu, unsigned *n) { *n = 4; return 0; }
int nvmlDeviceGetCurrPcieLinkWidth(void *gpu, unsigned *n) { *n = BUS == 4 ? 8 : 16; return 0; }
"""


def address(bus):
    return f"0000:{bus:02x}:00.0"


@pytest.fixture
def ports_on(monkeypatch):
    def properties(bus):
        return SimpleNamespace(pci_domain_id=0, pci_bus_id=bus, pci_device_id=0, major=9, minor=0)

    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(torch.version, "hip", None)
    return smi.ports_of


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_nvml(ports_on, tmp_path, monkeypatch):
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "nvml.so"]
    subprocess.run(command, input=NVML, text=True, check=True)
    library = ctypes.CDLL(tmp_path / "nvml.so")
    monkeypatch.setattr(smi, "_nvml", lambda: library)
    assert ports_on(1) == Ports(address(1), 32, 0, "NVLink", {address(2): 300})
    assert ports_on(3) == Ports(address(3), 32, 450, "NVLink", {})
    assert ports_on(4) == Ports(address(4), 16, 0, "NVLink", {})
    with pytest.raises(RuntimeError, match="GetHandleByPciBusId_v2 failed with NVML's error 6"):
        ports_on(5)
    assert ctypes.c_int.in_dll(library, "users").value == 0


@pytest.mark.parametrize(("generation", "pcie"), [(5, 64), ("N/A", 0)])
def test_amd_smi(ports_on, monkeypatch, generation, pcie):
    def bandwidth(_, peer):
        if peer == 3:
            raise LookupError
        return {"min_bandwidth": 64000, "max_bandwidth": 64000}

    static = {"pcie_interface_version": generation, "max_pcie_width": 16}
    amdsmi = SimpleNamespace(
        AmdSmiException=LookupError,
        amdsmi_init=lambda: None,
        amdsmi_get_processor_handle_from_bdf={address(1): 1}.get,
        amdsmi_get_processor_handles=lambda: [1, 2, 3, 4],
        amdsmi_get_gpu_device_bdf=address,
        amdsmi_topo_get_link_type=lambda _, peer: {"hops": 1, "type": 1 if peer == 4 else 2},
        amdsmi_get_minmax_bandwidth_between_processors=bandwidth,
        amdsmi_get_pcie_info=lambda _: {"pcie_static": static},
    )
    monkeypatch.setitem(sys.modules, "amdsmi", amdsmi)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert ports_on(1) == Ports(address(1), pcie, 0, "xGMI", {address(2): 64, address(3): 0})


def switched(bus):
    return Ports(address(bus), 64, 450, "NVLink", {})


def bridged(bus):
    return Ports(address(bus), 32, 0, "NVLink", {address(bus ^ 1): 300})


def meshed(bus, gbps=64):
    return Ports(address(bus), 64, 0, "xGMI", {address(n): gbps for n in range(8) if n != bus})


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        ([*map(switched, range(8))], Links("NVSwitch", 450)),
        ([*map(switched, range(2))], Links("NVSwitch", 450)),
        ([*map(switched, [0, 0, 1, 1])], Links("NVSwitch", 337.5)),
        ([*map(bridged, [0, 1])], Links("NVLink", 300)),
        ([*map(bridged, [1, 2])], Links("PCIe", 32)),
        ([*map(bridged, range(4))], Links("NVLink and PCIe", 48)),
        ([bridged(0), bridged(2)._replace(pcie_gbps=8)], Links("PCIe", 8)),
        ([*map(meshed, range(8))], Links("xGMI", 448)),
        ([*map(meshed, range(2))], Links("xGMI", 64)),
        ([meshed(0), meshed(1, gbps=0)], None),
        ([switched(0), None], None),
        ([switched(0)] * 2, None),
    ],
)
def test_what_the_links_leave_a_collective(ranks, expected):
    assert links.links_among(json.loads(json.dumps(ranks))) == expected


def test_a_driver_that_fails_or_hangs_tells_nothing(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(links, "_PATIENCE", 0.05)
    for ports_of in (lambda _: ctypes.CDLL("no such library"), lambda _: released.wait(60)):
        monkeypatch.setattr(smi, "ports_of", ports_of)
        assert links.answer(links.ask.__wrapped__(None)) is None
    released.set()


def test_the_cost_model_takes_the_real_links_unless_ranks_share_one_gpu():
    with offline_context("sm_90", 2) as (ctx, _):
        usual = ctx._executor.comm
    cost, pcie = Cost(0, 0, 9e6, launches=0), replace(usual, links=Links("PCIe", 30))
    assert (cost.microseconds(usual), cost.microseconds(pcie)) == (20, 300)
    shared = [cost.microseconds(replace(comm, ranks_per_gpu=2)) for comm in (usual, pcie)]
    assert shared[0] == shared[1]


@pytest.mark.gpu
def test_this_machines_driver_answers():
    ports = smi.ports_of(torch.device("cuda", 0))
    print(ports)
    assert ports.pcie_gbps or ports.switch_gbps or ports.direct_gbps
