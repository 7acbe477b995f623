"""Triton's cache: what makes a kernel compile again, and a cache that cannot be used."""

import errno
import fcntl
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import filelock
import pytest
import torch
import triton
import triton.language as tl

import symfuse
from symfuse.runtime.arch import ARCHITECTURES
from symfuse.runtime.launch.compiler import build
from symfuse.runtime.launch.parameters import Pointer


@triton.jit
def _kernel(out):
    tl.store(out, 1)


def compile_it():
    return build(_kernel, (Pointer(0, torch.int32),), {}, ARCHITECTURES["sm_90"], 32)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.filterwarnings("ignore:.*CompiledKernel.__del__")
@pytest.mark.parametrize("pattern", ["__grp__*", "_kernel.json", "*.cubin"])
@pytest.mark.parametrize("damage", ["emptied", "cut", "overwritten", "other"])
def test_a_damaged_cache_is_named(cache, pattern, damage):
    whole = compile_it().kernel
    [file] = cache.glob(f"*/{pattern}")
    content = file.read_bytes()
    file.write_bytes(
        {
            "emptied": b"",
            "cut": content[:-20],
            "overwritten": b"\xff" * len(content),
            "other": b"[]",
        }[damage]
    )
    try:
        assert compile_it().kernel == whole  # Triton may notice, and compile it again.
    except symfuse.SymfuseError as error:
        assert f"cache in {cache} " in str(error) and "delete" in str(error)


def test_a_cache_that_cannot_be_written_is_named(cache):
    cache.write_text("")  # Unlike permissions, a file in its place stops root too.
    with pytest.raises(symfuse.SymfuseError, match=f"{re.escape(str(cache))}.*TRITON_CACHE_DIR"):
        compile_it()


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_a_cache_without_flock_is_used_without_a_lock(cache, monkeypatch, number):
    monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=OSError(number, "no locks")))
    with mock.patch.object(filelock, "FileLock", side_effect=NotImplementedError):  # As in 3.16.
        assert compile_it().kernel == next(cache.glob("*/*.cubin")).read_bytes()


def test_a_fault_of_the_kernel_is_not_blamed_on_the_cache(cache):
    with pytest.raises(triton.CompilationError):
        build(_kernel, (1,), {}, ARCHITECTURES["sm_90"], 32)


@triton.jit
def _transpose(matrix):
    index = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)
    tl.store(matrix + index, tl.trans(tl.load(matrix + index)))


def test_a_kernel_that_outgrows_shared_memory_is_refused_with_both_sizes():
    small = replace(ARCHITECTURES["sm_86"], shared_kib=1)
    with pytest.raises(symfuse.UnsupportedDeviceError, match=r"_transpose needs \d+.*sm_86 has 1"):
        build(_transpose, (Pointer(0, torch.int32),), {}, small, 256)


KEYS = """
import sys, torch, triton, symfuse
from unittest import mock
from tests.offline import offline_context
from tests.samples import NAMES, Sample
keys = {name: [] for name in NAMES}
with (
    offline_context("sm_90", 2) as (ctx, _),
    mock.patch("triton.compile", lambda source, *_: keys[name].append(source.hash())),
    mock.patch("symfuse.runtime.launch.compiler._checked"),
    mock.patch("symfuse.runtime.launch.compiler.triton_key"),
):
    for name in [*NAMES][:: int(sys.argv[1])]:
        Sample(ctx, name)()
print(*sum(keys.values(), []))
"""


def test_only_what_a_kernel_uses_is_in_its_key(tmp_path):
    root = Path(symfuse.__file__).parents[1]
    for package in ("symfuse", "tests"):
        shutil.copytree(root / package, tmp_path / package)

    def keys(order=1):
        environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path / "cache")}
        command = [sys.executable, "-c", KEYS, str(order)]
        return subprocess.check_output(command, cwd=tmp_path, env=environment).split()

    def edit(name, old, new):
        path = tmp_path / "symfuse" / name
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    before = keys()
    for path in (tmp_path / "symfuse").rglob("*.py"):
        if "@triton.jit" not in (text := path.read_text()):
            path.write_text(f"# An edit.\n{text}")
    assert keys(order=-1) == before and len(before) > len({*before}) > 15

    edit("runtime/device/layout.py", "INBOXES: Final = 16", "INBOXES: Final = 8")
    edit("fused/quant/formats.py", "return 2.0**-96 if", "return 2.0**-95 if")
    changed = {old for old, new in zip(before, keys(), strict=True) if old != new}
    assert before[0] in changed  # all_reduce's, which has signals
    assert before[6] in changed  # quantize's, which has a least scale
    assert len(changed) < len({*before})
