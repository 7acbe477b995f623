"""The direct launch, against a stand-in driver that is built from CUDA's own header."""

import ctypes
import re
import shutil
import subprocess
from array import array
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

import symfuse
from symfuse.runtime.arch import ARCHITECTURES
from symfuse.runtime.calls.key import buffer_of
from symfuse.runtime.launch import cuda_launch, kernels
from symfuse.runtime.launch.parameters import Ints, flatten

STAND_IN = """
#include "cuda.h"
long long seen[12];
CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction f, void **p, void **extra) {
    long long facts[] = {
        c->gridDimX * c->gridDimY * c->gridDimZ, c->blockDimX * c->blockDimY * c->blockDimZ,
        (long long)c->hStream, (long long)f,
        c->numAttrs == 1 && c->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            && c->attrs->value.programmaticStreamSerializationAllowed == 1,
        c->sharedMemBytes, *(long long *)p[0], *(long long *)p[1], *(long long *)p[2],
        4 * *(float *)p[3], *(long long *)p[4], *(long long *)p[5],
    };
    for (int i = 0; i < 12; i++) seen[i] = facts[i];
    return c->hStream || extra ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}
CUresult cuGetErrorName(CUresult error, const char **name) { *name = "NO_STREAM"; return 0; }
"""


@triton.jit
def _kernel(out, pair, nothing, scale, SIZE: tl.constexpr):
    tl.store(out, tl.sum(tl.load(out + tl.arange(0, SIZE))) * scale + pair[1])


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_driver_gets_the_grid_and_the_latest_words(tmp_path, monkeypatch):
    headers = Path(triton.__file__).parent / "backends/nvidia/include"
    command = ["cc", "-shared", "-fPIC", f"-I{headers}", "-xc", "-", "-o", tmp_path / "driver.so"]
    subprocess.run(command, input=STAND_IN, text=True, check=True)
    driver = ctypes.CDLL(tmp_path / "driver.so")
    monkeypatch.setattr(cuda_launch, "_driver", lambda: driver)
    monkeypatch.setattr(cuda_launch, "_load", lambda *_: 7 << 40)

    args, values, addresses = (
        (buffer_of("out", torch.empty(1024)), Ints([-1, 5 << 32]), None, 0.75),
        [],
        [],
    )
    compiled = kernels.build(_kernel, args, {"SIZE": 1024}, ARCHITECTURES["sm_90"], 128)
    flatten(args, values, addresses)
    parameters = re.search(r"\.entry _kernel\((.*?)\)", compiled.asm["ptx"], re.DOTALL)[1]
    assert parameters.count(".param") == len(values) + 2
    assert cuda_launch.serves(compiled)

    words = array("q", values)
    queue = cuda_launch.bind(compiled, 0, 66, words)
    words[addresses[0][0]] = 3 << 40
    queue(9 << 40)
    launched = [66, 128, 9 << 40, 7 << 40, 1, compiled.metadata.shared]
    passed = [3 << 40, -1, 5 << 32, 3, 0, 0]
    assert list((ctypes.c_longlong * 12).in_dll(driver, "seen")) == launched + passed
    with pytest.raises(symfuse.SymfuseError, match="launching _kernel failed with NO_STREAM"):
        queue(0)
