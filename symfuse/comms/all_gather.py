"""All-gather. A rank sends its `x` to each peer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from symfuse.comms.algorithm import launch_best
from symfuse.comms.move import DirectMove, Move, PacketMove, StreamedMove
from symfuse.comms.schedule import Parts
from symfuse.comms.shards import check_dim, gather_sizes, gathered_size, resized
from symfuse.runtime.calls.planner import Planner
from symfuse.runtime.calls.request import Out, Output, Request
from symfuse.runtime.launch.buffers import Buffer


@dataclass(frozen=True, kw_only=True)
class AllGather(Request):
    name = "all_gather"
    algorithms = (PacketMove(), DirectMove(), StreamedMove())

    x: Buffer
    dim: int = 0
    sizes: Sequence[int] | None = None
    out: Out = None
    algorithm: str | None = None

    @property
    def axis(self) -> int:
        return check_dim(self.x, self.dim)

    @property
    def shard_sizes(self) -> tuple[int, ...]:
        return gather_sizes(self.sizes, self.x.shape[self.axis], self.group)

    def check(self) -> None:
        super().check()
        gather_sizes(self.sizes, self.x.shape[self.axis], self.group)

    def outputs(self) -> list[Output]:
        x, axis = self.x, self.axis
        shape = resized(x.shape, axis, gathered_size(self.sizes, x.shape[axis], self.group))
        return [Output("out", self.out, shape, x.dtype, dim=axis)]

    def terms(self) -> dict[str, object]:
        shape = self.outputs()[0].shape
        return {"shape": shape, **super().terms(), "dim": self.axis, "sizes": self.shard_sizes}

    def plan(self, plan: Planner, outputs: Sequence[Buffer]) -> None:
        x, out = plan.dense(self.x, self.axis), outputs[0]
        slice_bytes = math.prod(x.shape[1:]) * x.itemsize
        shards = Parts.adjacent([size * slice_bytes for size in self.shard_sizes])
        if x.overlaps(out) and x.address != out.address + shards.offsets[self.group.rank]:
            x = plan.clone(x)
        job = Move(x, out, Parts.overlaid([x.nbytes] * self.group.world_size), shards)
        launch_best(plan, self.algorithms, job, self.algorithm, out.nbytes)
