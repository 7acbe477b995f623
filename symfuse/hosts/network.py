"""The context's own Gloo and NCCL groups. A fault ends them, and leaves the user's group alone."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from symfuse.runtime.streams import Helper
from symfuse.runtime.watchdog import COMPILE_ALLOWANCE

Message = tuple[int, torch.Tensor]
"""A peer, and contiguous bytes. Those of one peer are matched in order."""

_DATA_TAG, FAULT_TAG, COMPILING_TAG, _UNUSED_TAGS = range(4)
_SLACK = 10.0  # Seconds. The context's own deadlines come first, and give the better errors.
_ABORT_PATIENCE = 5.0

# Left to itself, PyTorch answers a fault in NCCL by ending the process.
_NCCL_SETTINGS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
}


def from_records(records: Any) -> torch.Tensor:
    """The bytes of a NumPy array, as Gloo takes them."""
    return torch.from_numpy(records.view("u1"))


@contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    """PyTorch's backends take these only from the environment, when they are made."""
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _connect_nccl(
    store: dist.Store, rank: int, size: int, device: torch.device, timeout: timedelta
) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    with _environment(_NCCL_SETTINGS):
        backend = dist.ProcessGroupNCCL(store, rank, size, options)
    group: Any = dist.ProcessGroup(store, rank, size)
    group._register_backend(torch.device("cuda"), dist.ProcessGroup.BackendType.NCCL, backend)
    group._set_default_backend(dist.ProcessGroup.BackendType.NCCL)
    with torch.cuda.device(device):  # The first call makes the communicator, and needs all ranks.
        group.allreduce([torch.zeros(1, device=device)]).wait()
    return group


class Network:
    """Making one is collective, over just these ranks. Gloo also serves the roll call."""

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        device: torch.device,
        timeout: float,
        *,
        nccl: bool,
        loopback: bool,
    ) -> None:
        self.rank, self.size, self._device = rank, size, device
        self.peers = [peer for peer in range(size) if peer != rank]
        self.name = "nccl" if nccl else "gloo"
        limit = timedelta(seconds=min(timeout + _SLACK, 1e7))
        interfaces = {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"} - os.environ.keys()
        with _environment(dict.fromkeys(interfaces, "lo") if loopback else {}):
            self.gloo: Any = dist.ProcessGroupGloo(
                dist.PrefixStore("gloo", store), rank, size, limit
            )
            limit += timedelta(seconds=COMPILE_ALLOWANCE)
            self.gloo._set_default_timeout(limit)
            nccl_store = dist.PrefixStore("nccl", store)
            self._nccl = _connect_nccl(nccl_store, rank, size, device, limit) if nccl else None
        self._aborting: Helper | None = None
        self.awaited: int | None = None
        """The peer that a Gloo transfer is waiting for. NCCL does not tell."""

    def introduce(self, neighbours: Sequence[int]) -> None:
        """Collective. NCCL connects a pair at its first message, in a wait that nothing can end."""
        if self.name == "nccl":
            words = torch.zeros(2, len(neighbours), 8, dtype=torch.uint8, device=self._device)
            self.transfer(*(list(zip(neighbours, side, strict=True)) for side in words))
            torch.cuda.current_stream(self._device).synchronize()

    def transfer(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        """NCCL queues it on the current stream. Gloo has finished on return."""
        if self.name == "nccl":
            self._transfer_by_nccl(sends, receives)
            return
        # Gloo sends host memory only. On the CPU, nothing is copied.
        outgoing = [(peer, data.cpu()) for peer, data in sends]
        incoming = [
            (peer, data if data.is_cpu else torch.empty_like(data, device="cpu"))
            for peer, data in receives
        ]
        works = [(peer, self.gloo.recv([data], peer, _DATA_TAG)) for peer, data in incoming]
        works += [(peer, self.gloo.send([data], peer, _DATA_TAG)) for peer, data in outgoing]
        for peer, work in works:
            self.awaited = peer
            work.wait(self.gloo.options._timeout)
        for (_, data), (_, arrived) in zip(receives, incoming, strict=True):
            if data is not arrived:
                data.copy_(arrived)

    def _transfer_by_nccl(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        group = self._nccl
        if group is None:
            raise RuntimeError("NCCL's communicator has been aborted")
        with torch.cuda.device(self._device):
            group._start_coalescing(self._device)  # One by one, they would deadlock.
            try:
                for peer, data in sends:
                    group.send([data], peer, _DATA_TAG)
                for peer, data in receives:
                    group.recv([data], peer, _DATA_TAG)
            finally:
                work = group._end_coalescing(self._device)
            work.wait()

    def lost_peers(self) -> list[int]:
        """Those whose connection has closed. Gloo's errors name only an address."""
        lost = []
        for peer in self.peers:
            try:
                self._listen_in_vain(peer, _UNUSED_TAGS)
            except RuntimeError:
                lost.append(peer)
        return lost

    def _listen_in_vain(self, peer: int, tag: int) -> Any:
        return self.gloo.recv([torch.empty(1, device="cpu")], peer, tag)

    def sever(self) -> None:
        """End every wait, on the host and on the device. Any thread may call it, but only once."""
        # Gloo has no abort, but a receive that times out closes all connections of its interface.
        for interface in range(len(self.gloo.options._devices)):
            for peer in self.peers:
                with suppress(RuntimeError):
                    work = self._listen_in_vain(peer, _UNUSED_TAGS + interface)
                    work.wait(timedelta(milliseconds=1))
        group, self._nccl = self._nccl, None
        if group is not None:
            # It stops the kernels at once, but returns only when no captured graph has any left.
            self._aborting = Helper(target=group.abort, name="symfuse-abort", daemon=True)
            self._aborting.start()

    def close(self) -> None:
        """After `sever`."""
        del self.gloo  # Held until the process exits, it can abort it.
        if self._aborting:
            self._aborting.join(_ABORT_PATIENCE)
