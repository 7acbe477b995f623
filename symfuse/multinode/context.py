"""A context whose ranks do not all share memory, and a call on it."""

import dataclasses
import logging
import threading
import weakref
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch._C._profiler import _RecordFunctionFast

from symfuse.multinode import checkpoints
from symfuse.multinode.guard import Guard
from symfuse.multinode.network import Network
from symfuse.multinode.roll import name_ranks
from symfuse.runtime.call import Call
from symfuse.runtime.context import Context, by_name
from symfuse.runtime.errors import MismatchError, SymfuseError, UnsupportedDeviceError
from symfuse.runtime.startup.connect import Span
from symfuse.runtime.startup.rendezvous import Rendezvous
from symfuse.runtime.startup.tuning import ALGORITHMS
from symfuse.runtime.threads import outside_capture

Payloads = dict[int, list[torch.Tensor]]
"""Contiguous tensors by peer."""

_logger = logging.getLogger("symfuse.hosts")


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A flat view of a contiguous tensor."""
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


class SpanningContext(Context):
    """What a `Context` becomes on such a group: a context for each node, and a network."""

    _spans_nodes = True

    def _join(self, meeting: Rendezvous, span: Span) -> None:
        self._topology = topology = span.topology
        rank, world_size, home = topology.rank, self.world_size, topology.home
        with ExitStack() as undo:
            with meeting.step("nodes"):
                store = meeting.store_for(f"node {home[0]}")
                self._local = undo.enter_context(
                    Context(
                        dist.ProcessGroup(store, home.index(rank), len(home)),
                        heap_size=span.heap_size,
                        device=self.device,
                        timeout=self._timeout,
                        programs=span.programs,
                    )
                )
            with meeting.step("network"):
                try:
                    network = Network(
                        *(meeting.store_for("network"), rank, world_size),
                        *(self.device, self._timeout),
                        neighbours=sorted({*topology.proxies, *topology.clients} - {rank}),
                        nccl=span.nccl,
                        loopback=span.loopback,
                    )
                except RuntimeError as error:
                    kind = type(error) if isinstance(error, SymfuseError) else SymfuseError
                    raise kind(
                        f"rank {rank} cannot connect to the other nodes; GLOO_SOCKET_IFNAME and "
                        f"NCCL_SOCKET_IFNAME name the interface to use: {error}"
                    ) from error
                try:
                    self._guard = Guard(network, self._local, home, self._timeout)
                except BaseException:
                    network.sever()
                    raise
                self._shut_down = weakref.finalize(self, outside_capture, self._guard.shut_down)
                undo.callback(self._shut_down)
            undo.pop_all()
        self._backend = network.name
        # A handle's shapes depend on it, so it too must be in a compiled graph's cache key.
        self.name += f"/{len(home)}"
        by_name[self.name] = self
        self._calls, self._closed = None, False
        self._lock, self._count = threading.Lock(), 0
        self._paths, self._nbytes = Counter(), Counter()
        self._said: set[str] = set()
        # For each rank, its place on this node or -1.
        places = [home.index(other) if other in home else -1 for other in range(world_size)]
        self._ranks_at_home = torch.tensor(places, device=self.device)
        if span.isolated:
            ranks = name_ranks(span.isolated)
            self._say(f"the GPUs of {ranks} lack peer access, so they talk through {network.name}")
        elif topology.is_flat:
            self._say(f"no two ranks share a node, so all data goes through {network.name}")
        if self.device.type == "cuda" and not span.nccl:
            self._say("NCCL is absent or ranks share a GPU: Gloo takes its place, via host memory")

    def _say(self, message: str) -> None:
        if self.rank == 0 and message not in self._said:
            self._said.add(message)
            _logger.warning("symfuse: %s", message)

    def __repr__(self) -> str:
        nodes, state = len(self._topology.nodes), ", closed" * self._closed
        return (
            f"Context(rank {self.rank} of {self.world_size}, {nodes} nodes, {self.device}{state})"
        )

    def _check_open(self) -> None:
        if self._closed:
            raise SymfuseError("this context is closed")

    def _open_calls(self) -> Any:
        self._check_open()
        raise UnsupportedDeviceError(
            "this needs every peer's memory, and the context's ranks do not all share a node: "
            "make a process group and a context for each node"
        )

    def empty(self, shape: int | Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
        with SpanningCall(self, "empty") as call:
            size = (shape,) if isinstance(shape, int) else tuple(shape)
            call.agree(shape=size, dtype=dtype or torch.get_default_dtype())
        return self._local.empty(size, dtype)  # Heaps are alike, so all ranks refuse or none.

    def free(self, tensor: torch.Tensor) -> None:
        with SpanningCall(self, "free") as call:
            if not isinstance(tensor, torch.Tensor):
                raise TypeError(f"free takes a tensor, got {type(tensor).__name__}")
            call.agree(offset=call.comm.heap.offset_of(tensor), nbytes=tensor.nbytes)
        self._local.free(tensor)

    def synchronize(self) -> None:
        self._check_open()
        self._guard.drain()
        self._guard.raise_if_failed()

    def survivors(self) -> list[int]:
        dead = self._guard.find_dead()
        return [rank for rank in range(self.world_size) if rank not in dead]

    def _close(self, quietly: bool) -> None:
        if self._closed or self._guard.is_inherited():
            return
        guard, known = self._guard, self._guard.reported
        with ExitStack() as steps:
            steps.enter_context(self._on_close)
            steps.callback(self._shut_down)
            steps.callback(self._leave)
            try:
                guard.drain()
                with SpanningCall(self, "close") as call:
                    call.agree()
            except SymfuseError:
                if not (quietly or known):
                    raise

    def _leave(self) -> None:
        self._closed = True
        del self.group

    def __exit__(self, kind: type[BaseException] | None, error: Any = None, *_: object) -> None:
        if isinstance(error, SystemExit) and not error.code:
            kind = None  # Peers may still be in their last call.
        if kind is not None and not self._closed:
            self._guard.abandon(error)
        self._close(quietly=kind is not None)


class SpanningCall(Call):
    """A `with` block that checks a call's arguments, agrees on them, and then moves its data.

    An exception before `agree` is a refusal, which is harmless if every rank makes it. One after
    it is a fault. To the argument checks, `comm` has the rank and the size of the whole group.
    """

    def __init__(self, ctx: SpanningContext, operation: str) -> None:
        ctx._check_open()
        self._ctx, self._guard, self.operation = ctx, ctx._guard, operation
        self.local, self.topology = ctx._local, ctx._topology
        comm = self.local._open_calls().comm
        self.comm = dataclasses.replace(comm, rank=ctx.rank, world_size=ctx.world_size)
        self._text: str | None = None
        self._recorded = None

    def __enter__(self) -> "SpanningCall":
        self._guard.raise_if_failed()
        self._ctx._lock.acquire()
        self._ctx._count += 1
        self._profiled = _RecordFunctionFast(f"symfuse.{self.operation}")
        self._profiled.__enter__()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: Any = None, *_: object) -> None:
        ctx, guard = self._ctx, self._guard
        self._profiled.__exit__(None, None, None)
        try:
            if error is None:
                if self._recorded:
                    ctx._paths[self.operation, self._recorded[0]] += 1
                    ctx._nbytes[self.operation] += self._recorded[1]
            elif self._text is None and isinstance(error, Exception):
                self._refuse()
            else:
                guard.blame(error, self._text or self.operation)
                if isinstance(error, RuntimeError):  # Gloo's, NCCL's or this node's.
                    guard.raise_if_failed()
        finally:
            ctx._lock.release()

    def _refuse(self) -> None:
        """The caller gets its own error now, and any fault from its next call."""
        text = f"call {self.number}, which it refused"
        self._guard.stamp(self.number, f"{self.operation}(refused)")
        try:
            self._guard.call_roll(text)
        except BaseException as error:
            self._guard.blame(error, text)
            if not isinstance(error, RuntimeError):
                raise

    @property
    def number(self) -> int:
        return self._ctx._count

    def record(self, path: str, nbytes: int) -> None:
        self._recorded = path, nbytes

    def record_two_level(self, nbytes: int) -> None:
        self.record(self._ctx._backend if self.topology.is_flat else "two-level", nbytes)

    def record_direct(self, nbytes: int) -> None:
        backend = self._ctx._backend
        self.record(backend, nbytes)
        if not self.topology.is_flat:
            self._ctx._say(f"{self.operation} gains nothing from two levels, and uses {backend}")

    def check_algorithm(self, algorithm: str | None, names: Sequence[str] = ALGORITHMS) -> None:
        """A program that names one still runs, but each node chooses for its own stages."""
        if algorithm is not None and algorithm not in names:
            raise ValueError(
                f"algorithm must be {' or '.join(map(repr, names))}, got {algorithm!r}"
            )

    def agree(
        self, *, pairs: tuple[Sequence[int], Sequence[int]] | None = None, **terms: object
    ) -> None:
        """Wait until every rank's node has come with these terms.

        `pairs` are the sizes that this rank sends to each rank, and those that it expects.
        """
        through_host = self._ctx._backend == "gloo" and self.comm.device.type == "cuda"
        if through_host and torch.cuda.is_current_stream_capturing():
            raise UnsupportedDeviceError("a graph needs NCCL between nodes; this context has Gloo")
        description = f"{self.operation}({', '.join(f'{k}={v}' for k, v in terms.items())})"
        self._text = text = f"call {self.number}, {description}"
        self._stamp = self._guard.stamp(self.number, description)
        announced = self._guard.call_roll(text, pairs[0] if pairs else 0)
        if pairs:
            for peer, (sent, expected) in enumerate(zip(announced, pairs[1], strict=True)):
                if sent != expected:
                    raise MismatchError(
                        f"in {text}, rank {peer} sends {sent}, "
                        f"but rank {self.comm.rank} expects {expected} from it"
                    )
            self._guard.call_roll(text)  # Only the receiver can tell, so wait for every verdict.

    def exchange(self, sends: Payloads, receives: Payloads) -> None:
        """One trip over the network. All ranks of a node must make it, with peers or without."""
        sends, receives = (
            {peer: [as_bytes(tensor) for tensor in payload] for peer, payload in side.items()}
            for side in (sends, receives)
        )
        rank = self.comm.rank
        for source, target in zip(sends.pop(rank, ()), receives.pop(rank, ()), strict=True):
            target.copy_(source)
        self._guard.transfer(self._stamp, sends, receives)

    def alongside(self, work: Any) -> Any:
        return self.local._open_calls().streams.alongside(work)

    def seal(self, *results: torch.Tensor) -> None:
        """After the last write to these dense results: they become NaN if the call has failed."""
        checkpoints.seal(self.local, results)


Context._spanning = SpanningContext
