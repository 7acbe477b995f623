"""The status pages of an engine's other groups on this node.

A call that fails leaves NaN, which later calls of sound groups pass on. So the rank that returns
the tokens must know of a fault in a group that it is not part of.
"""

import torch.distributed as dist

from symfuse.api.context import Context
from symfuse.runtime.faults.status import StatusPage
from symfuse.runtime.memory.cpu import map_host_region
from symfuse.runtime.startup.descriptors import passed
from symfuse.runtime.startup.rendezvous import Rendezvous
from symfuse.runtime.startup.topology import node_identity, user_identity


def map_status_pages(
    world: dist.ProcessGroup, contexts: tuple[Context, ...], timeout: float, step_timeout: float
) -> list[tuple[list[int], StatusPage]]:
    """Each with the ranks of its group. Collective over `world`."""
    meeting, node, user = Rendezvous(world, timeout), node_identity(), user_identity()
    own = [
        (dist.get_process_group_ranks(ctx.group), region.handle)
        for ctx in contexts
        if (region := ctx._executor.comm.status_region)
    ]
    with meeting.step("status pages") as offers:
        offers.offer = [node, user, own]
    here = {rank: offer for rank, offer in enumerate(offers.results) if offer[0] == node}
    strangers = [rank for rank, offer in here.items() if offer[1] != user]
    nodes, users = ({tuple(offer[:n]) for offer in offers.results} for n in (1, 2))
    recipients = strangers if len(users) > len(nodes) else None
    with (
        passed(meeting, "pages", [handle for _, handle in own], recipients) as local,
        meeting.step("mapped"),  # Until then, no rank may close its contexts.
    ):
        return [
            (ranks, StatusPage(map_host_region(local(handle)), 0, len(ranks), step_timeout))
            for *_, pages in here.values()
            for ranks, handle in pages
            if dist.get_rank() not in ranks
        ]
