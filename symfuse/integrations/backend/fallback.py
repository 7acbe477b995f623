"""Gloo and NCCL, for what symfuse's kernels do not serve."""

import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from symfuse.integrations.backend.copies import Copies
from symfuse.runtime import torch_private

_TYPES = dist.ProcessGroup.BackendType
_CPU, _GPU = torch.device("cpu"), torch.device("cuda")


def _gloo(setup: Any) -> Any:
    store = dist.PrefixStore("gloo/", setup.store)
    gloo: Any = dist.ProcessGroupGloo(store, setup.group_rank, setup.group_size, setup.timeout)
    gloo.options.global_ranks_in_group = setup.global_ranks_in_group
    gloo.options.group_name = setup.group_id
    return gloo


def _nccl(setup: Any, options: Any) -> Any:
    """It connects at its first call, and takes no GPU memory until then."""
    options = options or dist.ProcessGroupNCCL.Options()
    torch_private.set_timeout(options, setup.timeout)
    options.global_ranks_in_group = setup.global_ranks_in_group
    options.group_name = setup.group_id
    store = dist.PrefixStore("nccl/", setup.store)
    return dist.ProcessGroupNCCL(store, setup.group_rank, setup.group_size, options)


class Fallback:
    """A plain process group for each of the two, and a count of their calls."""

    def __init__(self, setup: Any, nccl_options: Any) -> None:
        gloo = _gloo(setup)
        self._backends = {"gloo": {_CPU: (_TYPES.GLOO, gloo), _GPU: (_TYPES.GLOO, gloo)}}
        self._for_gpus = (
            "nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
        )
        if self._for_gpus == "nccl":
            nccl = _nccl(setup, nccl_options)
            self._backends["nccl"] = {_CPU: (_TYPES.GLOO, gloo), _GPU: (_TYPES.NCCL, nccl)}
        self._groups: dict[str, Any] = {}
        for name in self._backends:
            self._groups[name] = dist.ProcessGroup(setup.store, setup.group_rank, setup.group_size)
            self.register(self._groups[name], name)
        self._batch: list[dist.Work] = []
        self._block: Copies | None = None
        """While NCCL coalesces calls."""
        self.paths: Counter[tuple[str, str]] = Counter()
        self.nbytes: Counter[tuple[str, str]] = Counter()

    def register(self, group: dist.ProcessGroup, name: str | None = None) -> None:
        backends = self._backends[name or self._for_gpus]
        for device, (kind, backend) in backends.items():
            torch_private.register_backend(group)(device, kind, backend)
        torch_private.set_default_backend(group)(backends[_GPU][0])

    def choose(self, operation: str, x: Any, shared_gpu: bool = False) -> Any:
        """The group for a call on `x`, which is counted. NCCL refuses ranks that share a GPU."""
        is_tensor = isinstance(x, torch.Tensor)
        name = self._for_gpus if is_tensor and x.is_cuda and not shared_gpu else "gloo"
        self.paths[operation, name] += 1
        self.nbytes[operation, name] += x.numel() * x.element_size() if is_tensor else 0
        return self._groups[name]

    def call(
        self, group: Any, method: str, args: Sequence[Any], writes: bool, /, **kwargs: Any
    ) -> Any:
        """On a group from `choose`. If it `writes`, that is to its first argument."""
        block = self._block if group is self._groups[self._for_gpus] else None
        copies = block or Copies()
        work = getattr(group, method)(*copies.of(args, writes), **kwargs)
        return work if block else copies.back_after(work)

    def start_coalescing(self, device: torch.device) -> None:
        torch_private.start_coalescing(self._groups[self._for_gpus])(device)
        self._block = Copies()

    def end_coalescing(self, device: torch.device) -> Any:
        """The block's calls start only now, so this work is the one that copies back."""
        copies, self._block = self._block or Copies(), None
        return copies.back_after(torch_private.end_coalescing(self._groups[self._for_gpus])(device))

    def point_to_point(self, method: str, tensors: list[torch.Tensor], *args: int) -> dist.Work:
        """A send or a receive.

        On NCCL, an exchange deadlocks unless its operations start as one. Before PyTorch 2.14,
        `batch_isend_irecv` does that only for a plain `ProcessGroup`, and gives a subclass no sign
        of the batch. So it is read from that frame, and starts in whole with its first operation.
        """
        x = tensors[0]
        group = self.choose(method, x)
        if not self._batch and torch_private.get_backend(group)(x.device).supports_coalescing:
            if operations := _enclosing_batch():
                self._batch = [self._start_together(group, operations)] * len(operations)
        if self._batch:
            return self._batch.pop()
        return self.call(group, method, (tensors, *args), method != "send")

    def _start_together(self, group: Any, operations: list[dist.P2POp]) -> dist.Work:
        self.start_coalescing(device := operations[0].tensor.device)
        try:
            for operation in operations:
                x, method = operation.tensor, "send" if operation.op is dist.isend else "recv"
                tensors = [torch.view_as_real(x) if x.is_complex() else x]
                self.call(group, method, (tensors, operation.group_peer, 0), method != "send")
        finally:
            work = self.end_coalescing(device)
        return work

    def shutdown(self) -> None:
        self._groups[self._for_gpus].shutdown()

    def abort(self) -> None:
        self._groups[self._for_gpus].abort()


def _enclosing_batch() -> list[dist.P2POp]:
    """The operations of a `batch_isend_irecv` that is starting them one by one."""
    frame: Any = sys._getframe()
    while frame and frame.f_code is not dist.batch_isend_irecv.__code__:
        frame = frame.f_back
    return frame.f_locals["p2p_op_list"] if frame and "reqs" in frame.f_locals else []
