"""All-gather. A rank sends its `x` to each peer."""

from collections.abc import Sequence

from symfuse.comms.algorithm import launch_best
from symfuse.comms.move import ChunkMove, Move, PacketMove
from symfuse.comms.schedule import Parts
from symfuse.comms.shards import AlongDim, gather_sizes, gathered_size
from symfuse.runtime.calls import Buffers, Output, Planner


class AllGather(AlongDim):
    name = "all_gather"
    algorithms = (PacketMove(), ChunkMove("direct"), ChunkMove("streamed"))

    sizes: Sequence[int] | None = None

    @property
    def shard_sizes(self) -> tuple[int, ...]:
        return gather_sizes(self.sizes, self.length, self.group)

    def outputs(self) -> list[Output]:
        shape = self.resized(gathered_size(self.sizes, self.length, self.group))
        return [Output("out", self.out, shape, self.x.dtype, dim=self.axis)]

    def terms(self) -> dict[str, object]:
        sizes = self.shard_sizes
        return super().terms() | {"shape": self.resized(sum(sizes)), "sizes": sizes}

    def plan(self, plan: Planner, outputs: Buffers) -> None:
        x, out = plan.dense(self.x, self.axis), outputs[0]
        shards = self.parts(self.shard_sizes, x.itemsize)
        if x.overlaps(out) and x.address != out.address + shards.offsets[self.group.rank]:
            x = plan.clone(x)
        job = Move(x, out, Parts.overlaid([x.nbytes] * self.group.world_size), shards)
        launch_best(plan, self.algorithms, job, self.algorithm, out.nbytes)
