"""The two halves from which the operations are built. Tensors are dense, and split by rows.

A rank has a *proxy* on each node. To reduce, each node leaves its part of a rank's shard with that
rank's proxy, which sends it over. To gather, a rank sends its shard to its proxies, which share it
with their nodes. So a shard crosses once to or from each node, and every rank carries its share.
"""

import math
from collections.abc import Sequence
from itertools import chain

import torch

from symfuse.comms.all_gather import all_gather
from symfuse.comms.all_to_all import all_to_all
from symfuse.comms.arguments import shard_sizes
from symfuse.comms.reduce_scatter import reduce_scatter
from symfuse.multinode.context import SpanningCall, as_bytes
from symfuse.multinode.fold import fold

Sizes = dict[int, int]
"""The rows of each rank's shard, in the order in which the shards lie."""

_HALVES = (torch.bfloat16, torch.float16)
_ONE_TRIP_BYTES = 512 << 10  # A 400 Gb/s link sends this much in about the time of a trip.
_VECTOR = 16  # Elements. Shards that are multiples of it keep every access wide.


def split(x: torch.Tensor, sizes: Sizes) -> dict[int, torch.Tensor]:
    return dict(zip(sizes, x.detach().split(list(sizes.values())), strict=True))


def free_sizes(call: SpanningCall, rows: int, step: int = 1) -> Sizes:
    """Shards for an operation that may place them as it likes: so that no node reorders them."""
    order, step = call.topology.by_proxy, math.gcd(rows, step)
    sizes = shard_sizes(rows // step, len(order))
    return {rank: size * step for rank, size in zip(order, sizes, strict=True)}


def _by_proxy(call: SpanningCall, sizes: Sizes) -> tuple[Sizes, list[int]]:
    """The shards in the order of their proxies on this node, and each proxy's rows."""
    clients = call.topology.home_clients
    shares = [sum(sizes[rank] for rank in ranks) for ranks in clients]
    return {rank: sizes[rank] for rank in chain(*clients)}, shares


def _reorder(x: torch.Tensor, lying: Sizes, wanted: Sizes, out: torch.Tensor) -> torch.Tensor:
    shards = split(x, lying)
    torch.cat([as_bytes(shards[rank]) for rank in wanted], out=as_bytes(out))
    return out


def clients_sizes(call: SpanningCall, sizes: Sizes) -> Sizes:
    return {rank: sizes[rank] for rank in call.topology.clients}


def reduce_at_home(call: SpanningCall, x: torch.Tensor, sizes: Sizes, op: str) -> torch.Tensor:
    """This node's part of the shards of this rank's clients. A sum is not rounded yet."""
    local, x = call.local, x.detach()
    order, shares = _by_proxy(call, sizes)
    if list(order) != list(sizes):
        x = _reorder(x, sizes, order, torch.empty_like(x))
    op = "sum" if op == "avg" else op
    if call.topology.is_flat:
        return x
    if not (op == "sum" and x.dtype in _HALVES):
        return reduce_scatter(x, local, op=op, sizes=shares)
    # A reduce-scatter would round. Moving the terms takes the same bytes on the links.
    own, count = shares[local.rank], local.world_size
    if len(set(shares)) == 1:
        terms = all_to_all(x, local)
    else:
        terms = all_to_all(x, local, send_sizes=shares, recv_sizes=[own] * count)
    part = x.new_empty((own, *x.shape[1:]), dtype=torch.float32)
    return fold(terms.view(count, part.numel()), part)


def send_to_clients(
    call: SpanningCall, planes: Sequence[torch.Tensor], sizes: Sizes
) -> list[torch.Tensor]:
    """Each plane has the shards of this rank's clients. It returns `[nodes, own shard]` of each."""
    proxies, own = call.topology.proxies, sizes[call.topology.rank]
    shards = [split(plane, clients_sizes(call, sizes)) for plane in planes]
    terms = [plane.new_empty((len(proxies), own, *plane.shape[1:])) for plane in planes]
    call.exchange(
        {client: [plane[client] for plane in shards] for client in call.topology.clients},
        {proxy: [plane[node] for plane in terms] for node, proxy in enumerate(proxies)},
    )
    return terms


def send_to_proxies(
    call: SpanningCall, planes: Sequence[torch.Tensor], sizes: Sizes
) -> list[torch.Tensor]:
    """Each plane is this rank's shard. It returns the shards of this rank's clients."""
    theirs = clients_sizes(call, sizes)
    arrived = [plane.new_empty((sum(theirs.values()), *plane.shape[1:])) for plane in planes]
    shards = [split(plane, theirs) for plane in arrived]
    call.exchange(
        {proxy: list(planes) for proxy in call.topology.proxies},
        {client: [plane[client] for plane in shards] for client in theirs},
    )
    return arrived


def gather_at_home(call: SpanningCall, x: torch.Tensor, sizes: Sizes, out: torch.Tensor) -> None:
    """`x` has the shards of this rank's clients, and `out` gets all shards."""
    order, shares = _by_proxy(call, sizes)
    if list(order) == list(sizes):
        all_gather(x, call.local, sizes=shares, out=out.detach())
    else:
        _reorder(all_gather(x, call.local, sizes=shares), order, sizes, out)


def scatter_sum(
    call: SpanningCall, x: torch.Tensor, sizes: Sizes, op: str, out: torch.Tensor
) -> torch.Tensor:
    """`out` becomes this rank's shard of the reduction."""
    (terms,) = send_to_clients(call, [reduce_at_home(call, x, sizes, op)], sizes)
    return fold(terms, out, op, call.comm.world_size)


def gather(
    call: SpanningCall, planes: Sequence[torch.Tensor], sizes: Sizes, outs: Sequence[torch.Tensor]
) -> None:
    """Each of `outs` gets every rank's shard of its plane. They cross in one trip."""
    for arrived, out in zip(send_to_proxies(call, planes, sizes), outs, strict=True):
        gather_at_home(call, arrived, sizes, out)


def reduce_everywhere(call: SpanningCall, x: torch.Tensor, op: str, out: torch.Tensor) -> None:
    """`out`, which may be `x`, becomes the whole reduction."""
    topology, x, out = call.topology, x.detach().view(-1), out.detach().view(-1)
    sizes, nodes = free_sizes(call, len(x), _VECTOR), len(topology.nodes)
    most = 4 * len(x) * (nodes - 1) / len(topology.home)
    if not (topology.is_even and most <= _ONE_TRIP_BYTES):
        own = scatter_sum(call, x, sizes, op, x.new_empty(sizes[topology.rank]))
        gather(call, [own], sizes, [out])
        return
    # Even nodes' ranks are each other's proxies, and so hold the same shards. All of them add.
    part = reduce_at_home(call, x, sizes, op)
    terms = part.new_empty(nodes, len(part))
    call.exchange(
        {proxy: [part] for proxy in topology.proxies},
        {proxy: [term] for proxy, term in zip(topology.proxies, terms, strict=True)},
    )
    gather_at_home(call, fold(terms, x.new_empty(len(part)), op, call.comm.world_size), sizes, out)
