"""The HIP calls, against a stand-in library with HIP's C signatures. It needs no AMD GPU."""

import ctypes
import shutil
import subprocess

import pytest

import symfuse
from symfuse.runtime.arch import ARCHITECTURES
from symfuse.runtime.memory import hip

STAND_IN = """
#include <stddef.h>
typedef struct { char reserved[64]; } Handle;
#define BASE ((char *)0x7f0000000000)
int hipExtMallocWithFlags(void **p, size_t n, unsigned f) { *p = BASE + n + f; return n >> 40; }
int gpus = 2;
int hipGetDevice(int *device) { *device = 1; return 0; }
int hipGetDeviceCount(int *count) { *count = gpus; return 0; }
int hipExtGetLinkTypeAndHopCount(int a, int b, unsigned *link, unsigned *hops) {
    *link = a / 2 == b / 2 ? 4 : 2; /* xGMI within a pair, or else PCIe */
    *hops = 1;
    return a == b;
}
int hipFree(void *p) { return (char *)p < BASE; }
int hipIpcGetMemHandle(Handle *h, void *p) { ((void **)h)[7] = p; return 0; }
int hipIpcOpenMemHandle(void **p, Handle h, unsigned f) { *p = ((void **)&h)[7]; return f != 1; }
int hipIpcCloseMemHandle(void *p) { return (char *)p < BASE; }
int hipHostRegister(void *p, size_t n, unsigned flags) { return flags != 2; }
int hipHostGetDevicePointer(void **p, void *host, unsigned f) { *p = (char *)host + 8; return f; }
int hipHostUnregister(void *p) { return (char *)p < BASE; }
int hipGetLastError(void) { return 0; }
const char *hipGetErrorName(int status) { return status == 1 ? "hipErrorInvalidValue" : "other"; }
"""
BASE = 0x7F0000000000
COARSE_GRAINED, FINE_GRAINED, UNCACHED = 0, 1, 3

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


@pytest.fixture
def runtime(tmp_path, monkeypatch):
    library = tmp_path / "stand_in.so"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=STAND_IN, text=True, check=True)
    monkeypatch.setattr(hip, "_loaded_runtime", lambda: ctypes.CDLL(library))
    return ctypes.CDLL(library)


@pytest.fixture
def driver(runtime, monkeypatch, arch):
    monkeypatch.setattr(hip, "arch_of", lambda _: ARCHITECTURES[arch])
    return hip.HipDriver()


@pytest.mark.parametrize(
    ("arch", "heap"),
    [("gfx90a", COARSE_GRAINED), ("gfx942", FINE_GRAINED), ("gfx950", FINE_GRAINED)],
)
def test_addresses_sizes_and_handles_survive_the_calls(driver, heap):
    address = driver.malloc(5 << 32, uncached=False)
    assert address == BASE + (5 << 32) + heap
    assert driver.malloc(64, uncached=True) == BASE + 64 + UNCACHED
    assert driver.open_handle(driver.get_handle(address)) == address
    assert driver.register(address, 4096) == address + 8
    for release in (driver.close_handle, driver.unregister, driver.free):
        release(address)
    with pytest.raises(symfuse.SymfuseError, match=r"hipExtMallocWithFlags.*hipErrorInvalidValue"):
        driver.malloc(1 << 40, uncached=False)


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942"])
def test_a_coarse_grained_heap_is_not_shared_over_pcie(runtime, driver, arch):
    ctypes.c_int.in_dll(runtime, "gpus").value = 4
    handle = driver.get_handle(BASE)
    if arch == "gfx90a":
        with pytest.raises(symfuse.UnsupportedDeviceError, match="GPUs 1 and 2 have no xGMI"):
            driver.open_handle(handle)
    else:
        assert driver.open_handle(handle) == BASE
