"""The status pages of an engine's other groups on this node.

A call that fails leaves NaN, which later calls of sound groups pass on. So the rank that returns
the tokens must know of a fault in a group that it is not part of.
"""

import torch.distributed as dist

from symfuse.api.context import Context
from symfuse.runtime.faults.status import StatusPage
from symfuse.runtime.memory.cpu import map_host_region
from symfuse.runtime.startup.rendezvous import Rendezvous
from symfuse.runtime.startup.topology import node_identity


def map_status_pages(
    world: dist.ProcessGroup, contexts: tuple[Context, ...], timeout: float, step_timeout: float
) -> list[tuple[list[int], StatusPage]]:
    """Each with the ranks of its group. Collective over `world`."""
    meeting, node = Rendezvous(world, timeout), node_identity()
    with meeting.step("status pages") as offers:
        offers.offer = [
            (node, dist.get_process_group_ranks(ctx.group), region.handle)
            for ctx in contexts
            if (region := ctx._executor.comm.status_region)
        ]
    with meeting.step("mapped"):  # Until then, no rank may close its contexts.
        return [
            (ranks, StatusPage(map_host_region(handle), 0, len(ranks), step_timeout))
            for offer in offers.results
            for where, ranks, handle in offer
            if where == node and dist.get_rank() not in ranks
        ]
