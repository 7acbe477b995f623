"""A job that names the backend, and that never destroys its groups."""

from integration_tests.processes import run_ranks

JOB = """
import os, sys, torch, torch.distributed as dist, symfuse
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard, DTensor

rank = int(os.environ["RANK"])
dist.init_process_group("symfuse", sys.argv[1], rank=rank, world_size=4)
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
x = DTensor.from_local(torch.full((2, 2), 1.0 + rank), mesh, [Replicate(), Partial()])
columns = x.redistribute(placements=[Replicate(), Shard(1)])
assert columns.full_tensor().tolist() == [[3 + rank // 2 * 4] * 2] * 2
assert set(symfuse.group_stats(mesh.get_group("tp"))) == {"reduce_scatter", "all_gather"}
assert mesh.get_group("dp").ctx is None and dist.group.WORLD.ctx is None

normed = symfuse.all_reduce_rmsnorm(torch.ones(1, 4), torch.ones(4), symfuse.group_context(), eps=0)
assert (normed.values.tolist(), normed.residual.tolist()) == ([[1] * 4], [[4] * 4])
print("done")
"""


def test_a_mesh_of_the_default_group(tmp_path):
    assert run_ranks(4, tmp_path, "-c", JOB, (tmp_path / "store").as_uri()).count("done") == 4
