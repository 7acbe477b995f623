"""The context: a group's shared memory, and the executor of its calls."""

import itertools
import math
import weakref
from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.graph import increment_version

from symfuse.api.operations import OPERATIONS, algorithms_of
from symfuse.comms.barrier import Agreement
from symfuse.comms.custom import Launch
from symfuse.runtime.arch import DeviceLike
from symfuse.runtime.calls import check_tensor
from symfuse.runtime.calls.node import NodeExecutor
from symfuse.runtime.calls.peers import PeerExecutor
from symfuse.runtime.startup.communicator import Communicator
from symfuse.runtime.startup.connect import Settings, Span, connect
from symfuse.runtime.startup.rendezvous import Rendezvous
from symfuse.runtime.threads import outside_capture

by_name: "weakref.WeakValueDictionary[str, Context]" = weakref.WeakValueDictionary()
"""A compiled graph cannot hold a context, so it holds its name."""
_numbers = itertools.count()


class Context:
    """Ranks that are joined by a symmetric heap on each node. Creating one is collective.

    Args:
        group: an existing process group of any backend; the default group if None.
        heap_size: bytes, or a string such as "256MiB". A quarter, up to 64 MiB, is the workspace
            through which ordinary tensors stream. The rest serves `empty` and `zeros`.
        device: the current GPU if None and there is one, else the CPU.
        timeout: seconds that any one wait for a peer may take. A dead peer is noticed sooner, and
            one that compiles gets longer.
        programs: the most programs that a kernel may have. By default the GPU's SMs, divided among
            the ranks on it. Contexts that run at once should share that number.
    """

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
        settings = Settings(heap_size, device, timeout, programs, algorithms_of(*OPERATIONS))
        joined = connect(meeting, settings := self._adjust(settings))
        # Shapes depend on the rank and the size, so these must be in a compiled graph's cache key.
        name = f"{next(_numbers)}:{meeting.rank}/{meeting.world_size}"
        self._executor = _executor_for(name, meeting, joined, settings)
        self.group, self.name = group, self._executor.group.name
        self.rank, self.world_size, self.device = meeting.rank, meeting.world_size, joined.device
        self._hardware, self._ranks_per_gpu = joined.hardware, joined.ranks_per_gpu
        self._obstacle = joined.obstacle if isinstance(joined, Span) else ""
        self._on_close = ExitStack()
        by_name[self.name] = self
        dropped = weakref.finalize(self, outside_capture, self._executor.shut_down)
        dropped.atexit = self._executor.shuts_down_at_exit

    def _adjust(self, settings: Settings) -> Settings:
        """For the contexts of the backend and the plugins."""
        return settings

    def __repr__(self) -> str:
        nodes = len(self._executor.group.topology.nodes)
        spread, state = f"{nodes} nodes, " * (nodes > 1), ", closed" * self._executor.closed
        return f"Context(rank {self.rank} of {self.world_size}, {spread}{self.device}{state})"

    def _agree(self, operation: str, **terms: object) -> None:
        self._executor.run(Agreement, {"on": tuple(terms.items())}, operation)

    def empty(self, shape: int | Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
        """An uninitialised heap tensor, which peers can access in place. Collective."""
        with self._executor.refusing("empty"):
            size = (shape,) if isinstance(shape, int) else tuple(shape)
            try:
                like = torch.empty(size, dtype=dtype, device="meta")
            except RuntimeError as error:
                raise ValueError(f"bad shape {size}: {error}") from None
            if like.nbytes:
                tensor = self._executor.heap.allocate(like.nbytes).view(like.dtype).view(size)
            else:
                tensor = torch.empty(size, dtype=dtype, device=self.device)
        self._agree("empty", shape=tuple(like.shape), dtype=like.dtype)
        return tensor

    def zeros(self, shape: int | Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
        """A heap tensor of zeros. Collective."""
        tensor = self.empty(shape, dtype)
        tensor.view(-1).view(torch.uint8).zero_()
        return tensor

    def free(self, tensor: torch.Tensor) -> None:
        """Return a heap tensor's memory, and leave the tensor empty. Collective."""
        with self._executor.refusing("free"):
            check_tensor("the argument of free", tensor, None)
            offset = self._executor.heap.free(tensor) if tensor.nbytes else None
        self._agree("free", offset=offset)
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
        results = [results] if isinstance(results, torch.Tensor) else results
        arguments = {"kernel": kernel, "programs": programs, "args": args, "agreed": agreed}
        arguments |= {"results": results, "constants": constants}
        self._executor.run(Launch, arguments, getattr(kernel, "__name__", "launch"))
        increment_version(results)

    def synchronize(self) -> None:
        """Wait for the device's queued work, and raise if any call has failed on any rank."""
        self._executor.synchronize()

    def raise_if_failed(self) -> None:
        """Raise if any call has failed so far, on any rank. It does not wait for the device.

        A graph's replay runs no Python, so a call that fails in one just leaves NaN. Call this
        once the replay's results have reached the host: if it returns, they are right.
        Any thread may call it at any time.
        """
        self._executor.raise_if_failed()

    def survivors(self) -> list[int]:
        """The ranks whose process has not died, or had not by the time that `close` returned."""
        dead = self._executor.find_dead()
        return [rank for rank in range(self.world_size) if rank not in dead]

    def stats(self) -> dict[str, dict[str, Any]]:
        """Calls, bytes and paths taken, by operation. Graph replays are not counted."""
        return self._executor.stats()

    def close(self) -> None:
        """Finish queued work and unmap the peers. Collective, and raises an unreported fault.

        Heap tensors stay valid as ordinary tensors: the heap is freed with the last of them.
        """
        self._close(quietly=False)

    def _close(self, quietly: bool) -> None:
        if self._executor.is_open():
            vars(self).pop("group", None)  # Held past its end, Gloo can abort the process at exit.
            with self._on_close:
                self._executor.close(quietly)

    def __enter__(self) -> "Context":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: Any = None, *_: object) -> None:
        if isinstance(error, SystemExit) and not error.code:
            kind = None  # Peers may still be in their last call.
        if kind is not None and self._executor.is_open():
            self._executor.leave_with(error)
        self._close(quietly=kind is not None)


def _executor_for(
    name: str, meeting: Rendezvous, joined: Communicator | Span, settings: Settings
) -> PeerExecutor:
    # Most programs never need the two that are imported here.
    if isinstance(joined, Span):
        from symfuse.multinode.executor import MultiNodeExecutor

        executor = MultiNodeExecutor(name, meeting, joined, settings._replace(may_span=False))
        if joined.obstacle:
            executor.nodes.say(f"the test of peer access failed: {joined.obstacle}")
        return executor
    if settings.hands_over:
        from symfuse.multinode.handover import executor_with_handover

        return executor_with_handover(name, meeting, joined)
    return NodeExecutor(name, joined)
