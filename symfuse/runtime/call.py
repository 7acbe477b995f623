"""One collective call: its place in the order of calls, its signature, and its launches."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch._C._profiler import _RecordFunctionFast
from torch.autograd import profiler

from symfuse.runtime.device import layout
from symfuse.runtime.device.link import Frame, Program, Result
from symfuse.runtime.errors import HeapExhaustedError, SymfuseError
from symfuse.runtime.faults.recorder import describe
from symfuse.runtime.launch import kernels
from symfuse.runtime.launch.parameters import Address
from symfuse.runtime.launch.streams import StreamOrder
from symfuse.runtime.memory.heap import MAX_WORKSPACE
from symfuse.runtime.sizes import ceil_div, format_size
from symfuse.runtime.startup.connect import Communicator
from symfuse.runtime.tape import TAPE, Launch
from symfuse.runtime.threads import wait_interruptibly

# All ones is a NaN in every other floating-point type that has one.
_NAN_BYTES = {torch.float8_e4m3fnuz: 0x80, torch.float8_e5m2fnuz: 0x80}

_kept_for_graphs: list[torch.Tensor] = []


class Calls:
    """The sequence of a context's calls."""

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self.lock = threading.Lock()
        self.streams = StreamOrder(comm.device)
        self.count = 0
        self.refusing_since: int | None = None
        self.last_refused = 0
        self.lent_workspace = False
        self.paths: Counter[tuple[str, str]] = Counter()
        self.nbytes: Counter[str] = Counter()
        self.scripts: dict[Hashable, Any] = {}
        """What `repeat.py` keeps of earlier calls."""

    @property
    def reported(self) -> bool:
        return self.comm.status.reported

    def raise_if_failed(self) -> None:
        if self.comm.status.failed():
            self.comm.status.reported = True
            raise self.comm.status.error()

    def synchronize(self) -> None:
        """Wait for the device. Ctrl-C abandons the context, which ends the kernels that wait."""
        comm = self.comm
        if comm.device.type != "cpu":
            wait_interruptibly(comm.provider.synchronize, comm.status.abandon)

    def shut_down(self) -> None:
        """Finish queued work, and unmap the peers."""
        comm = self.comm
        if comm.status.is_inherited():
            return
        with ExitStack() as last, comm.mappings:
            last.callback(comm.status.say_closed)
            self.synchronize()
            if self.streams.has_captured():
                # A graph may outlive the context. Its kernels then find failed channels, and give NaN.
                channels = comm.signal_region.view(0, 8 * layout.PACKETS).view(torch.int64)
                channels.data[layout.STATE :: layout.CHANNEL_WORDS] = layout.FAILED
                comm.provider.synchronize()
                _kept_for_graphs.append(channels)
                if self.lent_workspace:  # PyTorch's kernels write to it, whatever the channels say.
                    _kept_for_graphs.append(comm.heap.workspace)


class Call:
    """A `with` block that checks a call's arguments and launches its kernels.

    It counts even if the arguments are refused, so a later call never pairs with an earlier one.
    """

    __slots__ = ("_calls", "_range", "_recorded", "comm", "launched", "operation")

    def __init__(self, calls: Calls, operation: str) -> None:
        self._calls, self.comm, self.operation = calls, calls.comm, operation
        self.launched = False
        self._recorded: tuple[str, int] | None = None

    def __enter__(self) -> "Call":
        calls = self._calls
        try:
            calls.raise_if_failed()
        except SymfuseError as fault:
            raise type(fault)(f"{self.operation} cannot run: {fault}") from None
        calls.lock.acquire()
        calls.count += 1
        self._range = None
        if profiler._is_profiler_enabled:  # `record_function` costs microseconds even when off.
            self._range = _RecordFunctionFast(f"symfuse.{self.operation}")
            self._range.__enter__()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: Any, _: object) -> None:
        calls = self._calls
        if self._range is not None:
            self._range.__exit__(None, None, None)
        if kind is not None and not issubclass(kind, Exception):
            self.comm.status.abandon(error)  # Ctrl-C, perhaps halfway through a kernel.
        elif not self.launched:
            terms = (("refused", kind.__name__),) if kind else ()
            self.comm.status.sign(calls.count, describe(self.operation, terms))
        if kind is None and self._recorded:
            path, nbytes = self._recorded
            calls.paths[self.operation, path] += 1
            calls.nbytes[self.operation] += nbytes
        if kind is None or self.launched:
            calls.refusing_since = None
            if calls.count - calls.last_refused == layout.COUNT_MASK // 2:
                self.comm.status.forget_refusals()  # Before their counts come round again.
        else:
            calls.last_refused = calls.count
            calls.refusing_since = calls.refusing_since or calls.count
            self.comm.status.refuse(calls.refusing_since, calls.count)
        calls.lock.release()
        if kind is None and self.comm.arch.backend == "cpu":
            calls.raise_if_failed()

    @property
    def number(self) -> int:
        """Its place among the context's calls."""
        return self._calls.count

    def record(self, path: str, nbytes: int) -> None:
        """Count this call in the statistics, unless it ends in an error."""
        self._recorded = path, nbytes
        if tape := TAPE.get():
            tape.record = self.operation, path, nbytes

    def alongside(self, work: Callable[[], None]) -> AbstractContextManager[None]:
        """Let local `work` run while the launches of a `with` block do."""
        return self._calls.streams.alongside(work)

    def borrow_workspace(self) -> torch.Tensor:
        """This rank's workspace as bytes, to fill for the peers to read in the next launch.

        No mail lands in it meanwhile: that of earlier launches has arrived, and no peer gets past
        the next one alone. That launch must use no mailbox, and end with a barrier.
        """
        self._calls.streams.follow()
        self._calls.lent_workspace |= self._calls.streams.has_captured()
        workspace = self.comm.heap.workspace
        if tape := TAPE.get():
            tape.borrowed = range(workspace.data_ptr(), workspace.data_ptr() + len(workspace))
        return workspace

    def channels_for(self, staging_bytes: int) -> int:
        """How many channels a program must pool to have mailboxes of this size."""
        comm = self.comm
        channels = max(ceil_div(staging_bytes, comm.slot_bytes), 1)
        if channels > comm.programs:
            workspace = 2 * comm.world_size * (staging_bytes + 256 * comm.programs)
            error = HeapExhaustedError if workspace <= MAX_WORKSPACE else SymfuseError
            raise error(
                f"{self.operation} streams rows of {format_size(staging_bytes)}, which do not fit "
                f"this heap's workspace: use heap_size='{ceil_div(4 * workspace, 1 << 20)}MiB'"
            )
        return channels

    def launch(
        self,
        kernel: Any,
        programs: int,
        *args: object,
        agreed: dict[str, object],
        results: Iterable[torch.Tensor | None] = (),
        channels: int = 1,
        threads: int = kernels.THREADS,
        **constants: Hashable,
    ) -> None:
        """Queue `kernel(frame, *args, **constants)`.

        Peers must make the same call with the same `agreed` terms, which must settle the grid and
        every remote address. `results` are dense tensors that become NaN if the call fails.
        """
        comm, description = self.comm, describe(self.operation, tuple(agreed.items()))
        frame = Frame(
            rank=comm.rank,
            signature=comm.status.sign(self._calls.count, description),
            timeout_ns=comm.timeout_ns,
            heap=comm.heaps[comm.rank],
            signal=comm.signals[comm.rank],
            status=comm.status_address,
            slot_bytes=comm.slot_bytes,
            channels=channels,
            heaps=comm.heaps,
            signals=comm.signals,
            results=tuple(_as_result(tensor) for tensor in results if tensor is not None),
            arch=comm.arch,
            program=Program(threads, channels > 1),
        )
        self._calls.streams.follow()
        kernels.launch(
            kernel,
            programs,
            (frame, *args),
            constants,
            device=comm.device,
            arch=comm.arch,
            threads=threads,
        )
        self.launched = True
        if (tape := TAPE.get()) and tape.steps and isinstance(last := tape.steps[-1], Launch):
            last.description = description


def _as_result(tensor: torch.Tensor) -> Result:
    nbytes = tensor.nbytes if tensor.dtype.is_floating_point or tensor.dtype.is_complex else 0
    return Result(Address(tensor.data_ptr()), nbytes, _NAN_BYTES.get(tensor.dtype, 0xFF))
