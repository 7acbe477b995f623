"""HIP's memory calls, through the very runtime library that PyTorch has loaded."""

import ctypes
from ctypes import byref, c_size_t, c_uint, c_void_p
from pathlib import Path

from symfuse.runtime.errors import SymfuseError, UnsupportedDeviceError

_DEVICE_MALLOC_UNCACHED = c_uint(3)
_LAZY_ENABLE_PEER_ACCESS = c_uint(1)
_HOST_REGISTER_MAPPED = c_uint(2)


class _Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


def _loaded_runtime() -> ctypes.CDLL:
    # A second copy of the runtime would know nothing of PyTorch's devices and streams.
    for mapping in Path("/proc/self/maps").read_text().splitlines():
        if "libamdhip64.so" in mapping:
            return ctypes.CDLL(mapping[mapping.index("/") :])
    raise UnsupportedDeviceError("PyTorch has not loaded libamdhip64.so")


class HipDriver:
    def __init__(self) -> None:
        self._hip = _loaded_runtime()
        self._hip.hipGetErrorName.restype = ctypes.c_char_p

    def _call(self, name: str, *args: object) -> None:
        if status := getattr(self._hip, name)(*args):
            self._hip.hipGetLastError()  # Or PyTorch's next launch would report it again.
            raise SymfuseError(f"{name} failed with {self._hip.hipGetErrorName(status).decode()}")

    def _pointer_from(self, name: str, *args: object) -> int:
        pointer = c_void_p()
        self._call(name, byref(pointer), *args)
        return pointer.value or 0

    def malloc(self, nbytes: int, *, uncached: bool) -> int:
        if uncached:
            return self._pointer_from(
                "hipExtMallocWithFlags", c_size_t(nbytes), _DEVICE_MALLOC_UNCACHED
            )
        return self._pointer_from("hipMalloc", c_size_t(nbytes))

    def free(self, address: int) -> None:
        self._call("hipFree", c_void_p(address))

    def get_handle(self, address: int) -> bytes:
        handle = _Handle()
        self._call("hipIpcGetMemHandle", byref(handle), c_void_p(address))
        return bytes(handle)

    def open_handle(self, handle: bytes) -> int:
        native = _Handle.from_buffer_copy(handle)
        return self._pointer_from("hipIpcOpenMemHandle", native, _LAZY_ENABLE_PEER_ACCESS)

    def close_handle(self, address: int) -> None:
        self._call("hipIpcCloseMemHandle", c_void_p(address))

    def register(self, host_address: int, nbytes: int) -> int:
        host = c_void_p(host_address)
        self._call("hipHostRegister", host, c_size_t(nbytes), _HOST_REGISTER_MAPPED)
        return self._pointer_from("hipHostGetDevicePointer", host, c_uint(0))

    def unregister(self, host_address: int) -> None:
        self._call("hipHostUnregister", c_void_p(host_address))
