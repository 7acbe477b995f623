"""Runtime faults. Bad arguments raise plain `ValueError` or `TypeError` instead."""


class SymfuseError(RuntimeError):
    """The base of every fault at run time. Bad arguments raise `ValueError` or `TypeError`.

    It is raised as it is for calls or replays that overlap, a peer that left with an exception, a
    bad value that a kernel found, a closed context, a forked child and an unusable Triton cache.
    """


class NoMemoryError(TypeError, ValueError):
    """A tensor has no memory that a kernel could use. Callers may catch it as either kind."""


class PeerTimeoutError(SymfuseError):
    """A rank did not arrive within the context's `timeout`, or died and so never will.

    The message names the rank and the call. The context has failed: close it and make a new one.
    """


class MismatchError(SymfuseError):
    """The ranks differ in a call, or in their context's settings.

    The message shows both sides. The context has failed: close it and make a new one.
    """


class HeapExhaustedError(SymfuseError):
    """The heap has no room for a tensor, or its workspace has none for one row.

    The message names a `heap_size` that would do. The context stays usable.
    """


class UnsupportedDeviceError(SymfuseError):
    """symfuse cannot do this on these devices.

    The GPU is not a supported one or lacks the format, the ranks cannot open each other's memory,
    or the call needs all ranks on one node.
    """
