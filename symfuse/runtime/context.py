"""The context: a group's shared memory and synchronisation state."""

import itertools
import math
import weakref
from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from typing import Any, ClassVar

import torch
import torch.distributed as dist
import triton

from symfuse.runtime.arch import DeviceLike
from symfuse.runtime.call import Call, Calls
from symfuse.runtime.device import layout
from symfuse.runtime.device.barrier import barrier
from symfuse.runtime.device.lifecycle import begin, finish
from symfuse.runtime.device.link import Frame
from symfuse.runtime.errors import PeerTimeoutError, SymfuseError
from symfuse.runtime.faults.status import PATIENCE_AFTER_FAULT
from symfuse.runtime.startup.connect import Span, connect
from symfuse.runtime.startup.rendezvous import Rendezvous
from symfuse.runtime.threads import outside_capture

by_name: "weakref.WeakValueDictionary[str, Context]" = weakref.WeakValueDictionary()
"""A compiled graph cannot hold a context, so it holds its name."""
_numbers = itertools.count()


@triton.jit
def _meet_kernel(frame: Frame) -> None:
    finish(barrier(begin(frame)))


def meet(call: Call, **agreed: object) -> None:
    """Queue a bare barrier, which checks that all ranks agree on these terms."""
    call.launch(_meet_kernel, 1, agreed=agreed, threads=64)


class Context:
    """Ranks that are joined by a symmetric heap on each node. Creating one is collective.

    Args:
        group: an existing process group of any backend; the default group if None.
        heap_size: bytes, or a string such as "256MiB". A quarter, up to 64 MiB, is the workspace
            through which ordinary tensors stream. The rest serves `empty` and `zeros`.
        device: the current GPU if None and there is one, else the CPU.
        timeout: seconds that any one wait for a peer may take. A dead peer is noticed sooner, and
            one that compiles gets longer.
        programs: the most programs that a kernel may have. By default the GPU's processors,
            divided among the ranks on it. Contexts that run at once should share that number.
    """

    _spanning: ClassVar[Any]
    """The subclass for a group that spans nodes, which `symfuse.multinode` puts here."""

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        *,
        heap_size: int | str = "256MiB",
        device: DeviceLike = None,
        timeout: float = 300.0,
        programs: int | None = None,
    ) -> None:
        if group is None and (group := dist.group.WORLD) is None:
            raise ValueError("there is no default process group: symfuse.init() makes one")
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a process group that has this rank, got {group!r}")
        if not 0 < timeout < math.inf:
            raise ValueError(f"timeout must be a positive number of seconds, got {timeout!r}")
        meeting = Rendezvous(group, timeout)
        comm = connect(meeting, heap_size, device, timeout, programs)
        self.group = group
        self.rank, self.world_size, self.device = meeting.rank, meeting.world_size, comm.device
        # Shapes depend on the rank and the size, so these must be in a compiled graph's cache key.
        self.name = f"{next(_numbers)}:{self.rank}/{self.world_size}"
        by_name[self.name] = self
        self._timeout = timeout
        self._hardware, self._ranks_per_gpu = comm.hardware, comm.ranks_per_gpu
        self._on_close = ExitStack()
        if isinstance(comm, Span):
            # Only the ranks together can tell which kind they need, and that is after `__new__`.
            self.__class__ = self._spanning
            self._spanning._join(self, meeting, comm)
            return
        self._calls: Calls | None = Calls(comm)
        self._paths, self._nbytes = self._calls.paths, self._calls.nbytes
        self._dead: list[int] = []
        self._shut_down = weakref.finalize(self, outside_capture, self._calls.shut_down)
        self._shut_down.atexit = False  # An exiting process should not wait for absent peers.

    def __repr__(self) -> str:
        state = "" if self._calls else ", closed"
        return f"Context(rank {self.rank} of {self.world_size}, {self.device}{state})"

    def _open_calls(self) -> Calls:
        if self._calls is None:
            raise SymfuseError("this context is closed")
        return self._calls

    def empty(self, shape: int | Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
        """An uninitialised heap tensor, which peers can access in place. Collective."""
        with start_call(self, "empty") as call:
            size = (shape,) if isinstance(shape, int) else tuple(shape)
            try:
                like = torch.empty(size, dtype=dtype, device="meta")
            except RuntimeError as error:
                raise ValueError(f"bad shape {size}: {error}") from None
            if like.nbytes:
                tensor = call.comm.heap.allocate(like.nbytes).view(like.dtype).view(size)
            else:
                tensor = torch.empty_like(like, device=self.device)
            meet(call, shape=size, dtype=like.dtype)
            return tensor

    def zeros(self, shape: int | Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
        """A heap tensor of zeros. Collective."""
        tensor = self.empty(shape, dtype)
        tensor.view(-1).view(torch.uint8).zero_()
        return tensor

    def free(self, tensor: torch.Tensor) -> None:
        """Return a heap tensor's memory, and leave the tensor empty. Collective."""
        with start_call(self, "free") as call:
            if not isinstance(tensor, torch.Tensor):
                raise TypeError(f"free takes a tensor, got {type(tensor).__name__}")
            meet(call, offset=call.comm.heap.free(tensor) if tensor.nbytes else None)
            tensor.data = tensor.new_empty(0)

    def launch(
        self,
        kernel: Any,
        programs: int,
        *args: object,
        agreed: dict[str, Hashable] | None = None,
        results: Sequence[torch.Tensor] = (),
        **constants: Any,
    ) -> None:
        """Queue `kernel(frame, *args, **constants)`, built from `symfuse.device`. Collective.

        Ranks must match in the kernel's name, `programs`, the constants, the `agreed` values and
        where their heap tensors lie. `results` become NaN if the call fails.
        """
        with start_call(self, kernel.__name__) as call:
            comm = call.comm
            limit = min(comm.programs, layout.packet_programs(self.world_size))
            if not 1 <= programs <= limit:
                raise ValueError(f"programs must be from 1 to {limit} here, got {programs}")
            if not all(result.is_contiguous() for result in results):
                raise ValueError("results must be contiguous")
            tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
            if any(tensor.device != self.device for tensor in tensors):
                raise ValueError(f"every tensor must be on {self.device}")
            places = tuple(map(comm.heap.offset_of, tensors))
            terms = {**(agreed or {}), **constants, "programs": programs, "heap offsets": places}
            call.launch(kernel, programs, *args, agreed=terms, results=results, **constants)
            call.record("custom", sum(result.nbytes for result in results))

    def synchronize(self) -> None:
        """Wait for the device's queued work, and raise if any call has failed on any rank."""
        calls = self._open_calls()
        calls.synchronize()
        calls.raise_if_failed()

    def survivors(self) -> list[int]:
        """The ranks whose process has not died, or had not by the time that `close` returned."""
        dead = self._calls.comm.status.find_dead() if self._calls else self._dead
        return [rank for rank in range(self.world_size) if rank not in dead]

    def stats(self) -> dict[str, dict[str, Any]]:
        """Calls, bytes and paths taken, by operation. Graph replays are not counted."""
        stats: dict[str, dict[str, Any]] = {}
        for (operation, path), count in self._paths.items():
            blank = {"calls": 0, "bytes": self._nbytes[operation], "paths": {}}
            stats.setdefault(operation, blank)["calls"] += count
            stats[operation]["paths"][path] = count
        return stats

    def close(self) -> None:
        """Finish queued work and unmap the peers. Collective, and raises an unreported fault.

        Heap tensors stay valid as ordinary tensors: the heap is freed with the last of them.
        """
        self._close(quietly=False)

    def _close(self, quietly: bool) -> None:
        calls, self._calls = self._calls, None
        if calls is None or calls.comm.status.is_inherited():
            return
        status = calls.comm.status
        del self.group  # Held past its destruction, a Gloo group can abort the process at exit.
        with self._on_close:
            self._shut_down()
            # Memory should outlive the peers' mappings of it, so wait for them to let go.
            missing = status.leave(PATIENCE_AFTER_FAULT if quietly else self._timeout)
            self._dead = status.find_dead()
        if quietly or calls.reported:
            return
        calls.raise_if_failed()
        if missing:
            raise PeerTimeoutError(
                f"rank {missing[0]} did not close within {self._timeout:g} s\n"
                + status.flight_record()
            )

    def __enter__(self) -> "Context":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: Any = None, *_: object) -> None:
        if isinstance(error, SystemExit) and not error.code:
            kind = None  # Peers may still be in their last call.
        # Peers already know of a refusal, and give the better error for it.
        if kind is not None and self._calls and not self._calls.refusing_since:
            self._calls.comm.status.abandon(error)
        self._close(quietly=kind is not None)


def start_call(ctx: Context, operation: str) -> Call:
    """The `with` block in which an operation checks its arguments and launches."""
    if not isinstance(ctx, Context):
        raise TypeError(f"{operation} needs a symfuse.Context, got {type(ctx).__name__}")
    return Call(ctx._open_calls(), operation)
