"""The HIP calls, against a stand-in library with HIP's C signatures. It needs no AMD GPU."""

import ctypes
import shutil
import subprocess

import pytest

import symfuse
from symfuse.runtime.memory.hip import HipDriver

STAND_IN = """
#include <stddef.h>
typedef struct { char reserved[64]; } Handle;
#define BASE ((char *)0x7f0000000000)
int hipMalloc(void **p, size_t n) { *p = BASE + n; return n >> 40 ? 2 : 0; }
int hipExtMallocWithFlags(void **p, size_t n, unsigned flags) { *p = BASE + n + flags; return 0; }
int hipFree(void *p) { return (char *)p < BASE; }
int hipIpcGetMemHandle(Handle *h, void *p) { ((void **)h)[7] = p; return 0; }
int hipIpcOpenMemHandle(void **p, Handle h, unsigned f) { *p = ((void **)&h)[7]; return f != 1; }
int hipIpcCloseMemHandle(void *p) { return (char *)p < BASE; }
int hipHostRegister(void *p, size_t n, unsigned flags) { return flags != 2; }
int hipHostGetDevicePointer(void **p, void *host, unsigned f) { *p = (char *)host + 8; return f; }
int hipHostUnregister(void *p) { return (char *)p < BASE; }
int hipGetLastError(void) { return 0; }
const char *hipGetErrorName(int status) { return status == 2 ? "hipErrorOutOfMemory" : "other"; }
"""
BASE = 0x7F0000000000


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_addresses_sizes_and_handles_survive_the_calls(tmp_path, monkeypatch):
    library = tmp_path / "stand_in.so"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=STAND_IN, text=True, check=True)
    monkeypatch.setattr("symfuse.runtime.memory.hip._loaded_runtime", lambda: ctypes.CDLL(library))
    driver = HipDriver()

    address = driver.malloc(5 << 32, uncached=False)
    assert address == BASE + (5 << 32)
    assert driver.malloc(64, uncached=True) == BASE + 64 + 3  # hipDeviceMallocUncached
    assert driver.open_handle(driver.get_handle(address)) == address
    assert driver.register(address, 4096) == address + 8
    for release in (driver.close_handle, driver.unregister, driver.free):
        release(address)
    with pytest.raises(symfuse.SymfuseError, match=r"hipMalloc.*hipErrorOutOfMemory"):
        driver.malloc(1 << 40, uncached=False)
