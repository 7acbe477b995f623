"""How the ranks of a run keep in step, whatever a contender does."""

import textwrap
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

import symfuse

_T = TypeVar("_T")


class UnavailableError(Exception):
    """A contender cannot run this, for the reason in the message."""


class FailedError(UnavailableError):
    """A contender raised an error that nothing foresaw."""


class Team:
    """`ctx` only aligns the ranks. A fault in the context under test leaves it working."""

    def __init__(self, ctx: symfuse.Context) -> None:
        self._ctx = ctx
        self.rank, self.world_size, self.device = ctx.rank, ctx.world_size, ctx.device
        self.hardware = ctx._hardware
        self.on_gpu = self.device.type == "cuda"
        self.group: Any = dist.new_group(backend="gloo")
        self.ranks_per_gpu: int = max(self.gather(ctx._ranks_per_gpu))
        self.ranks_per_memory = self.ranks_per_gpu or self.world_size
        self.sm_count = self.l2_bytes = 0
        if self.on_gpu:
            gpu = torch.cuda.get_device_properties(self.device)
            self.sm_count = min(self.gather(gpu.multi_processor_count))
            self.l2_bytes = max(self.gather(gpu.L2_cache_size))

    def gather(self, value: _T) -> list[_T]:
        values = [value] * self.world_size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def agree(self, step: Callable[..., _T], *arguments: Any) -> _T:
        """Run `step`. If it raises on any rank, raise the same `UnavailableError` on all."""
        problem: tuple[type[UnavailableError], str] | None = None
        try:
            result = step(*arguments)
        except UnavailableError as error:
            problem = type(error), str(error)
        except Exception as error:
            if self.rank == 0:
                traceback.print_exc()
            problem = FailedError, textwrap.shorten(f"{type(error).__name__}: {error}", 400)
        for kind, reason in filter(None, self.gather(problem)):
            raise kind(reason)
        return result

    def align(self) -> None:
        """Make what is queued next start together on all ranks."""
        if self.on_gpu:
            symfuse.barrier(self._ctx)  # on the device: hosts leave a barrier 100 us apart
        else:
            dist.barrier(self.group)

    def synchronize(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()
