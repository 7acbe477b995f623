"""Queueing a compiled kernel straight through CUDA's driver.

Triton's launcher parses every argument on every call, and in 3.6 runs a C compiler for each new
signature. Here the arguments are an array of words, so a launch can be repeated as it stands.
"""

import ctypes
from array import array
from collections.abc import Callable
from ctypes import c_int, c_uint, c_void_p
from functools import cache
from typing import Any

import torch
import triton
from triton.compiler import CompiledKernel

from symfuse.runtime.errors import SymfuseError

_NO_CONTEXT = 201  # CUDA_ERROR_INVALID_CONTEXT


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int * 16))


class _Config(ctypes.Structure):
    _fields_ = (
        *((name, c_uint) for name in ("programs", "y", "z", "threads", "ty", "tz", "shared")),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


_PDL = _Attribute(id=6, value=(1,))  # PROGRAMMATIC_STREAM_SERIALIZATION
_NULL = c_void_p()


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _error_name(status: int) -> str:
    name = ctypes.c_char_p()
    _driver().cuGetErrorName(status, ctypes.byref(name))
    return name.value.decode() if name.value else f"error {status}"


def serves(compiled: CompiledKernel) -> bool:
    """Whether the kernel does without the scratch memory and descriptors of Triton's launcher."""
    facts = compiled.metadata
    return not (facts.global_scratch_size or facts.profile_scratch_size or facts.tensordesc_meta)


@cache
def _load(compiled: CompiledKernel, device: int) -> int:
    load = triton.runtime.driver.active.utils.load_binary
    return load(compiled.name, compiled.kernel, compiled.metadata.shared, device)[1]


def bind(
    compiled: CompiledKernel, device: int, programs: int, words: "array[int]"
) -> Callable[[int], None]:
    """A function that queues the kernel on a stream, with what `words` holds at that time."""
    facts, first = compiled.metadata, words.buffer_info()[0]
    config = _Config(programs, 1, 1, 32 * facts.num_warps, 1, 1, facts.shared)
    config.attributes = ctypes.addressof(_PDL)
    config.attribute_count = int(facts.launch_pdl)
    places = array("q", range(first, first + 8 * len(words), 8))
    places.extend([ctypes.addressof(_NULL)] * 2)  # Triton appends two scratch pointers.
    arguments: tuple[Any, ...] = (
        ctypes.byref(config),
        c_void_p(_load(compiled, device)),
        (c_void_p * len(places)).from_buffer(places),
        None,
    )
    launch = _driver().cuLaunchKernelEx

    def queue(stream: int, _alive: object = words) -> None:  # `places` points into them.
        config.stream = stream
        if (status := launch(*arguments)) == _NO_CONTEXT:
            torch.cuda.mem_get_info()  # A runtime call gives a new thread its context.
            status = launch(*arguments)
        if status:
            raise SymfuseError(
                f"launching {compiled.name} failed with {_error_name(status)}: an earlier kernel "
                "may be the cause, which CUDA_LAUNCH_BLOCKING=1 helps to find"
            )

    return queue
