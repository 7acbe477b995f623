"""The plain collectives across nodes."""

import operator

import torch
from torch import Tensor

from symfuse.comms.all_gather import AllGather
from symfuse.comms.all_reduce import AllReduce
from symfuse.comms.all_to_all import AllToAll
from symfuse.comms.barrier import Agreement, Barrier
from symfuse.comms.broadcast import Broadcast
from symfuse.comms.reduce_scatter import ReduceScatter
from symfuse.multinode import stages
from symfuse.multinode.nodes import Nodes, as_bytes
from symfuse.runtime.calls import Buffers, Planner


def agreement(nodes: Nodes, plan: Planner, request: Agreement, outputs: Buffers) -> None:
    plan.call(nodes.at_home, Barrier)


def all_reduce(nodes: Nodes, plan: Planner, request: AllReduce, outputs: Buffers) -> None:
    plan.call(stages.reduce_everywhere, nodes, plan.dense(request.x), request.op, outputs[0])
    nodes.record(plan, request.x.nbytes)


def reduce_scatter(nodes: Nodes, plan: Planner, request: ReduceScatter, outputs: Buffers) -> None:
    x, sizes = plan.dense(request.x, request.axis), dict(enumerate(request.shard_sizes))
    plan.call(stages.scatter_sum, nodes, x, sizes, request.op, outputs[0])
    nodes.record(plan, x.nbytes)


def all_gather(nodes: Nodes, plan: Planner, request: AllGather, outputs: Buffers) -> None:
    x, sizes = plan.dense(request.x, request.axis), dict(enumerate(request.shard_sizes))
    plan.call(stages.gather, nodes, [x], sizes, outputs)
    nodes.record(plan, outputs[0].nbytes)


def all_to_all(nodes: Nodes, plan: Planner, request: AllToAll, outputs: Buffers) -> None:
    """Every byte for another node must cross, whoever carries it, so there is only one level."""
    x = request.x if request.transposes else plan.dense(request.x, request.axis)
    out, (sends, receives) = outputs[0], request.sizes()

    def exchange(x: Tensor, out: Tensor) -> None:
        nodes.exchange(
            {peer: [part] for peer, part in enumerate(x.split(list(sends)))},
            {peer: [part] for peer, part in enumerate(out.split(list(receives)))},
        )

    def transpose(x: Tensor, out: Tensor) -> None:
        parts = [part.resolve_conj().resolve_neg() for part in x.split(list(sends), request.axis)]
        places = out.split(list(receives), request.concat_axis)
        arrivals = [place.new_empty(place.shape) for place in places]
        nodes.exchange(
            {peer: [part.contiguous()] for peer, part in enumerate(parts)},
            {peer: [part] for peer, part in enumerate(arrivals)},
        )
        torch.cat(arrivals, request.concat_axis, out=out)

    step = transpose if request.transposes else exchange
    plan.call(step, plan.clone(x) if x.overlaps(out) else x, out)
    plan.record(nodes.backend, x.nbytes)
    if not nodes.topology.is_flat:
        nodes.say(f"all_to_all gains nothing from two levels, and uses {nodes.backend}")


def broadcast(nodes: Nodes, plan: Planner, request: Broadcast, outputs: Buffers) -> None:
    src = operator.index(request.src)
    data = plan.clone(request.x) if nodes.rank == src else outputs[0]
    plan.call(_deal_and_gather, nodes, data, src, plan.on_heap(data))
    nodes.record(plan, data.nbytes)


def _deal_and_gather(nodes: Nodes, x: Tensor, src: int, on_heap: bool) -> None:
    """The source's node deals out shards, through all of its links, and the ranks gather them.

    Within a node they work on temporaries, since the source's is not on the heap.
    """
    data, topology = as_bytes(x), nodes.topology
    origin, sizes, sends = topology.node_of(src), stages.free_sizes(nodes, len(data), 16), {}
    if origin == topology.home:
        whole = data if nodes.rank == src else torch.empty_like(data)
        nodes.at_home(Broadcast, x=whole, src=origin.index(src), out=whole)
        shards = stages.split(whole, sizes)
        sends = {client: [shards[client]] for client in topology.clients}
    own = data.new_empty(sizes[nodes.rank])
    nodes.exchange(sends, {topology.proxy(origin, nodes.rank): [own]})
    gathered = torch.empty_like(data) if on_heap else data
    stages.gather(nodes, [own], sizes, [gathered])
    data.copy_(gathered)  # A copy onto itself launches nothing.


def barrier(nodes: Nodes, plan: Planner, request: Barrier, outputs: Buffers) -> None:
    """A proxy sends its stamp once all ranks of its node have come."""
    clients, proxies = nodes.topology.clients, nodes.topology.proxies
    plan.call(nodes.at_home, Barrier)
    plan.call(nodes.exchange, {rank: [] for rank in clients}, {rank: [] for rank in proxies})
    nodes.record(plan, 0)
