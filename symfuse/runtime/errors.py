"""Runtime faults. Bad arguments raise plain `ValueError` or `TypeError` instead."""


class SymfuseError(RuntimeError):
    """Base of every runtime fault."""


class NoMemoryError(TypeError, ValueError):
    """A tensor has no memory that a kernel could use. Callers may catch it as either kind."""


class PeerTimeoutError(SymfuseError):
    """A rank did not arrive within the context's timeout, or died and so never will."""


class MismatchError(SymfuseError):
    """Ranks disagree about a call or about the context."""


class HeapExhaustedError(SymfuseError):
    """The symmetric heap is too small for the request."""


class UnsupportedDeviceError(SymfuseError):
    """The device, or a format on that device, is not supported."""
