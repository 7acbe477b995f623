"""The two halves from which the operations are built. Tensors are dense, and split by rows.

A rank has a *proxy* on each node. To reduce, each node leaves its part of a rank's shard with that
rank's proxy, which sends it over. To gather, a rank sends its shard to its proxies, which share it
with their nodes. So a shard crosses once to or from each node, and every rank carries its share.
"""

import math
from collections.abc import Sequence
from itertools import chain

import torch

from symfuse.comms.all_gather import AllGather
from symfuse.comms.all_to_all import AllToAll
from symfuse.comms.reduce_scatter import ReduceScatter
from symfuse.comms.shards import shard_sizes
from symfuse.multinode.fold import fold
from symfuse.multinode.nodes import Nodes, as_bytes

Sizes = dict[int, int]
"""The rows of each rank's shard, in the order in which the shards lie."""

_HALVES = (torch.bfloat16, torch.float16)
_ONE_TRIP_BYTES = 512 << 10  # A 400 Gb/s link sends this much in about the time of a trip.
_VECTOR = 16  # Elements. Shards that are multiples of it keep every access wide.


def split(x: torch.Tensor, sizes: Sizes) -> dict[int, torch.Tensor]:
    return dict(zip(sizes, x.split(list(sizes.values())), strict=True))


def free_sizes(nodes: Nodes, rows: int, step: int = 1) -> Sizes:
    """Shards for an operation that may place them as it likes: so that no node reorders them."""
    order, step = nodes.topology.by_proxy, math.gcd(rows, step)
    sizes = shard_sizes(rows // step, len(order))
    return {rank: size * step for rank, size in zip(order, sizes, strict=True)}


def _by_proxy(nodes: Nodes, sizes: Sizes) -> tuple[Sizes, list[int]]:
    """The shards in the order of their proxies on this node, and each proxy's rows."""
    clients = nodes.topology.home_clients
    shares = [sum(sizes[rank] for rank in ranks) for ranks in clients]
    return {rank: sizes[rank] for rank in chain(*clients)}, shares


def _reorder(x: torch.Tensor, lying: Sizes, wanted: Sizes, out: torch.Tensor) -> torch.Tensor:
    shards = split(x, lying)
    torch.cat([as_bytes(shards[rank]) for rank in wanted], out=as_bytes(out))
    return out


def clients_sizes(nodes: Nodes, sizes: Sizes) -> Sizes:
    return {rank: sizes[rank] for rank in nodes.topology.clients}


def reduce_at_home(nodes: Nodes, x: torch.Tensor, sizes: Sizes, op: str) -> torch.Tensor:
    """This node's part of the shards of this rank's clients. A sum is not rounded yet."""
    local = nodes.local.group
    order, shares = _by_proxy(nodes, sizes)
    if list(order) != list(sizes):
        x = _reorder(x, sizes, order, torch.empty_like(x))
    op = "sum" if op == "avg" else op
    if nodes.topology.is_flat:
        return x
    if not (op == "sum" and x.dtype in _HALVES):
        return nodes.at_home(ReduceScatter, x=x, op=op, sizes=shares)
    # A reduce-scatter would round. Moving the terms takes the same bytes on the links.
    own, count = shares[local.rank], local.world_size
    if len(set(shares)) == 1:
        terms = nodes.at_home(AllToAll, x=x)
    else:
        terms = nodes.at_home(AllToAll, x=x, send_sizes=shares, recv_sizes=[own] * count)
    part = x.new_empty((own, *x.shape[1:]), dtype=torch.float32)
    return fold(terms.view(count, part.numel()), part)


def send_to_clients(
    nodes: Nodes, planes: Sequence[torch.Tensor], sizes: Sizes
) -> list[torch.Tensor]:
    """Each plane has the shards of this rank's clients. It returns `[nodes, own shard]` of each."""
    proxies, own = nodes.topology.proxies, sizes[nodes.topology.rank]
    shards = [split(plane, clients_sizes(nodes, sizes)) for plane in planes]
    terms = [plane.new_empty((len(proxies), own, *plane.shape[1:])) for plane in planes]
    nodes.exchange(
        {client: [plane[client] for plane in shards] for client in nodes.topology.clients},
        {proxy: [plane[node] for plane in terms] for node, proxy in enumerate(proxies)},
    )
    return terms


def send_to_proxies(
    nodes: Nodes, planes: Sequence[torch.Tensor], sizes: Sizes
) -> list[torch.Tensor]:
    """Each plane is this rank's shard. It returns the shards of this rank's clients."""
    theirs = clients_sizes(nodes, sizes)
    arrived = [plane.new_empty((sum(theirs.values()), *plane.shape[1:])) for plane in planes]
    shards = [split(plane, theirs) for plane in arrived]
    nodes.exchange(
        {proxy: list(planes) for proxy in nodes.topology.proxies},
        {client: [plane[client] for plane in shards] for client in theirs},
    )
    return arrived


def gather_at_home(nodes: Nodes, x: torch.Tensor, sizes: Sizes, out: torch.Tensor) -> None:
    """`x` has the shards of this rank's clients, and `out` gets all shards."""
    order, shares = _by_proxy(nodes, sizes)
    if list(order) == list(sizes):
        nodes.at_home(AllGather, x=x, sizes=shares, out=out)
    else:
        _reorder(nodes.at_home(AllGather, x=x, sizes=shares), order, sizes, out)


def scatter_sum(
    nodes: Nodes, x: torch.Tensor, sizes: Sizes, op: str, out: torch.Tensor
) -> torch.Tensor:
    """`out` becomes this rank's shard of the reduction."""
    (terms,) = send_to_clients(nodes, [reduce_at_home(nodes, x, sizes, op)], sizes)
    return fold(terms, out, op, nodes.world_size)


def gather(
    nodes: Nodes, planes: Sequence[torch.Tensor], sizes: Sizes, outs: Sequence[torch.Tensor]
) -> None:
    """Each of `outs` gets every rank's shard of its plane. They cross in one trip."""
    for arrived, out in zip(send_to_proxies(nodes, planes, sizes), outs, strict=True):
        gather_at_home(nodes, arrived, sizes, out)


def reduce_everywhere(nodes: Nodes, x: torch.Tensor, op: str, out: torch.Tensor) -> None:
    """`out`, which may be `x`, becomes the whole reduction."""
    topology, x, out = nodes.topology, x.view(-1), out.view(-1)
    sizes, count = free_sizes(nodes, len(x), _VECTOR), len(topology.nodes)
    most = 4 * len(x) * (count - 1) / len(topology.home)
    if not (topology.is_even and most <= _ONE_TRIP_BYTES):
        own = scatter_sum(nodes, x, sizes, op, x.new_empty(sizes[topology.rank]))
        gather(nodes, [own], sizes, [out])
        return
    # Even nodes' ranks are each other's proxies, and so hold the same shards. All of them add.
    part = reduce_at_home(nodes, x, sizes, op)
    terms = part.new_empty(count, len(part))
    nodes.exchange(
        {proxy: [part] for proxy in topology.proxies},
        {proxy: [term] for proxy, term in zip(topology.proxies, terms, strict=True)},
    )
    gather_at_home(nodes, fold(terms, x.new_empty(len(part)), op, nodes.world_size), sizes, out)
