"""PyTorch's symmetric memory: its reduction kernels, and copies between its barriers."""

import functools
import math
from abc import abstractmethod
from typing import Any, NamedTuple

import torch

from symfuse.bench.case import Call, Case
from symfuse.bench.contender import Contender, Setting, in_turn
from symfuse.bench.fusions import Norm
from symfuse.bench.matmuls import Matmul
from symfuse.bench.peers.local import local_step
from symfuse.bench.peers.matmuls import pipelined
from symfuse.bench.slots import Slot
from symfuse.bench.team import Team, UnavailableError
from symfuse.runtime import torch_private

_ops: Any = torch.ops.symm_mem


class Grid(NamedTuple):
    """A kernel's launch, as in PyTorch's CUDASymmetricMemoryOps.cu."""

    threads: int
    sharded: bool
    most_blocks: int = 24

    def blocks(self, size: int, world_size: int) -> int:
        per_block = self.threads * math.gcd(size, 16) * (world_size if self.sharded else 1)
        return min(self.most_blocks, math.ceil(size / per_block))


ONE_SHOT = Grid(threads=512, sharded=False)
TWO_SHOT = Grid(threads=1024, sharded=True)


class Kernel(NamedTuple):
    grid: Grid | None
    call: Call
    result: torch.Tensor


def environment(team: Team) -> dict[str, str]:
    return {"TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1"} if team.ranks_per_gpu > 1 else {}


class Memory:
    """One symmetric allocation, and every rank's copy of it."""

    def __init__(self, team: Team, size: int) -> None:
        symm_mem = torch_private.symmetric_memory
        self.team, self.group = team, team.group.group_name
        self.arena = symm_mem.empty(size, dtype=torch.uint8, device=team.device)
        handle = symm_mem.rendezvous(self.arena, self.group)
        self.barrier: Call = handle.barrier
        self.has_multicast = bool(handle.multicast_ptr)
        self._arenas = [handle.get_buffer(r, (size,), torch.uint8) for r in range(team.world_size)]

    def on_all_ranks(self, x: torch.Tensor) -> list[torch.Tensor]:
        start = x.data_ptr() - self.arena.data_ptr()
        return [arena[start : start + x.nbytes].view(x.dtype) for arena in self._arenas]

    def require_room(self, grid: Grid, size: int) -> None:
        """Each block waits for its peer on every rank, so a rank left no room stops them all.

        The kernels' launch bounds promise only one block to an SM.
        """
        team = self.team
        if grid.blocks(size, team.world_size) * team.ranks_per_gpu > team.sm_count:
            raise UnavailableError(
                f"{team.ranks_per_gpu} ranks' grids may not fit on one GPU together, and would hang"
            )


class _AllReduces(Contender):
    """Serves all-reduce, and all-reduce-norm by one more kernel."""

    def __init__(self, memory: Memory, arena: torch.Tensor) -> None:
        self._memory, self.arena = memory, arena

    def settings(self, case: Case) -> dict[str, Setting]:
        _require_sum(case)
        if case.operation not in ("all-reduce", "all-reduce-norm"):
            raise UnavailableError("it has no such operation")
        # As a temporary in a model would be, a norm's sum is one tensor that stays in the L2.
        total = None
        if isinstance(case, Norm):
            total = torch.empty(case.whole.shape, dtype=case.dtype, device=case.device)
        names = self._kernels(self.arena, self.arena)
        return {name: functools.partial(self._bind, case, name, total) for name in names}

    def _bind(self, case: Case, name: str, total: torch.Tensor | None, slot: Slot) -> Call:
        out = slot["out"] if total is None else total
        grid, call, result = self._kernels(slot["x"], out)[name]
        if grid:
            self._memory.require_room(grid, case.size)
        if not isinstance(case, Norm):
            return in_turn([call], result)
        values, scales = slot["values"], slot.get("scales")
        norm = local_step(case, slot, result, values, scales)
        return in_turn([call, norm], (values, scales, slot["residual_out"]))

    @abstractmethod
    def _kernels(self, x: torch.Tensor, out: torch.Tensor) -> dict[str, Kernel]: ...


class Direct(_AllReduces):
    """On tensors that are in symmetric memory."""

    def __init__(self, memory: Memory) -> None:
        super().__init__(memory, memory.arena)

    def _kernels(self, x: torch.Tensor, out: torch.Tensor) -> dict[str, Kernel]:
        arguments = x, "sum", self._memory.group
        kernels = {
            "one-shot": Kernel(
                ONE_SHOT, lambda: _ops.one_shot_all_reduce_out(*arguments, out), out
            ),
            "two-shot": Kernel(
                TWO_SHOT, lambda: _ops.two_shot_all_reduce_out(*arguments, out), out
            ),
            "two-shot in place": Kernel(TWO_SHOT, lambda: _ops.two_shot_all_reduce_(*arguments), x),
        }
        if self._memory.has_multicast:
            one_shot = _ops.multimem_one_shot_all_reduce_out
            kernels["multimem"] = Kernel(None, lambda: _ops.multimem_all_reduce_(*arguments), x)
            kernels["multimem one-shot"] = Kernel(None, lambda: one_shot(*arguments, out), out)
        return kernels

    def settings(self, case: Case) -> dict[str, Setting]:
        if case.operation == "barrier":
            return {"barrier": lambda _: self._memory.barrier}
        if case.operation == "broadcast":
            return {"copy": functools.partial(self._broadcast, case.root)}
        if case.operation not in ("all-gather", "all-to-all", "reduce-scatter"):
            return super().settings(case)
        _require_sum(case)
        settings: dict[str, Setting] = {}
        parts = None
        if case.reduction:
            settings["reduce_scatter_out"] = self._reduce_scatter
            parts = torch.empty(case.world_size, case.count, dtype=case.dtype, device=case.device)
        if case.operation == "all-gather" and self._memory.has_multicast:
            settings["multimem"] = self._multimem_all_gather
        for how in ("copies", "cat"):
            settings[how] = functools.partial(self._pull, case, how, parts)
        return settings

    def _reduce_scatter(self, slot: Slot) -> Call:
        x, out, group = slot["x"], slot["out"], self._memory.group
        self._memory.require_room(TWO_SHOT, x.nbytes)
        return lambda: _ops.reduce_scatter_out(x, group, False, out)

    def _multimem_all_gather(self, slot: Slot) -> Call:
        return lambda: _ops.multimem_all_gather_out(slot["x"], self._memory.group, slot["out"])

    def _pull(self, case: Case, how: str, parts: torch.Tensor | None, slot: Slot) -> Call:
        """The steps of PyTorch's low-contention collectives, which cannot take a view or `out`.

        "cat" does their copies in one kernel.
        """
        memory, out = self._memory, slot["out"]
        sources = memory.on_all_ranks(slot["x"])
        if case.operation != "all-gather":
            sources = [source.narrow(0, case.rank * case.count, case.count) for source in sources]
        target = out if parts is None else parts.view(-1)
        pulls: list[Call] = [lambda: torch.cat(sources, out=target)]
        if how == "copies":
            pairs = zip(target.chunk(case.world_size), sources, strict=True)
            pulls = [functools.partial(chunk.copy_, source) for chunk, source in pairs]
            pulls = pulls[case.rank :] + pulls[: case.rank]  # so that ranks read different peers
        steps = [memory.barrier, *pulls, memory.barrier]
        if parts is not None:
            steps.append(lambda: torch.sum(parts, 0, dtype=out.dtype, out=out))
        return in_turn(steps, out)

    def _broadcast(self, root: int, slot: Slot) -> Call:
        memory, x = self._memory, slot["x"]
        source = memory.on_all_ranks(x)[root]
        pull = [functools.partial(x.copy_, source)] if memory.team.rank != root else []
        return in_turn([memory.barrier, *pull, memory.barrier], x)


class Staged(_AllReduces):
    """On ordinary tensors, which it first copies into symmetric memory."""

    def settings(self, case: Case) -> dict[str, Setting]:
        if isinstance(case, Matmul) and not case.replicates:
            return {"pipelined": functools.partial(pipelined, case, self._memory.group)}
        return super().settings(case)

    def _kernels(self, x: torch.Tensor, out: torch.Tensor) -> dict[str, Kernel]:
        stage = self._memory.arena[: x.nbytes].view(x.dtype).view(x.shape)
        rest = "sum", self._memory.group, out
        one_shot, two_shot = _ops.one_shot_all_reduce_copy_out, _ops.two_shot_all_reduce_out
        return {
            "one-shot": Kernel(ONE_SHOT, lambda: one_shot(stage, x, *rest), out),
            "two-shot": Kernel(TWO_SHOT, lambda: two_shot(stage.copy_(x), *rest), out),
        }


def _require_sum(case: Case) -> None:
    if case.reduction not in (None, "sum"):
        raise UnavailableError("it only sums")
