"""Experts across nodes.

A rank sends its batch to its proxy on each node, which dispatches it there as if it were its own.
So a token crosses once to each node, and one sum comes back from each. Batches cross at
`max_tokens`: only the device knows the routing, and NCCL takes its sizes from the node.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from symfuse.comms.shards import shard_sizes
from symfuse.fused.moe.combine import Combine
from symfuse.fused.moe.dispatch import Dispatch, Dispatched
from symfuse.fused.moe.layer import Moe
from symfuse.fused.moe.mlp import plan_shared
from symfuse.fused.moe.routing import DispatchHandle, Routes, Shape, routed_on_node
from symfuse.fused.moe.shared import SharedExpert
from symfuse.multinode import stages
from symfuse.multinode.fold import fold
from symfuse.multinode.nodes import Nodes
from symfuse.runtime.calls import Buffer, Buffers, Planner
from symfuse.runtime.sizes import shard_range


def dispatch(nodes: Nodes, plan: Planner, request: Dispatch, outputs: Buffers) -> None:
    at_home = _send_tokens(nodes, plan, request, into=outputs)
    for target, source in zip(outputs, at_home, strict=True):
        if target is not source:
            _copy_rows(plan, target, source)
    nodes.record(plan, request.x.nbytes)


def combine(nodes: Nodes, plan: Planner, request: Combine, outputs: Buffers) -> None:
    y, max_tokens = request.y, request.handle._max_tokens
    if (capacity := math.prod(routed_on_node(request.group, max_tokens))) != y.shape[1]:
        y = _copy_rows(plan, plan.empty((len(y), capacity, y.shape[2]), y.dtype), y)
    routes, scale = request.handle._routes, float(request.scale)
    plan.call(_return_sums, nodes, y, routes, max_tokens, scale, request.residual, outputs[0])
    nodes.record(plan, outputs[0].nbytes)


def moe(nodes: Nodes, plan: Planner, request: Moe, outputs: Buffers) -> None:
    out, scale = outputs[0], float(request.routed_scale)
    sent = Dispatched.of(
        _send_tokens(nodes, plan, request.dispatch, request.plan_shared(plan, out))
    )
    y, shared = request.plan_routed(plan, sent), None if request.shared is None else out
    plan.call(_return_sums, nodes, y, sent.routes, request.max_tokens, scale, shared, out)
    nodes.record(plan, out.nbytes)


def shared_expert(nodes: Nodes, plan: Planner, request: SharedExpert, outputs: Buffers) -> None:
    """With `gather`. Without it the call meets no peer, and runs as on one node."""
    out = outputs[0]
    x, scales = request.start(plan, out)
    term, terms = plan.empty(x.shape, out.dtype), plan.empty(out.shape, out.dtype)
    plan_shared(plan, x, request.experts, term, x_scales=scales, accumulate=False)
    sizes = dict(enumerate(shard_sizes(len(out), nodes.world_size)))
    plan.call(stages.gather, nodes, [term], sizes, [terms])
    plan.call(Tensor.add_, out, terms)
    nodes.record(plan, out.nbytes)


def _copy_rows(plan: Planner, target: Buffer, source: Buffer) -> Buffer:
    """Between grouped tokens of two capacities. No expert has more rows than either."""
    rows = min(target.shape[1], source.shape[1])
    plan.copy(target[:, :rows], source[:, :rows])
    return target


def _send_tokens(
    nodes: Nodes,
    plan: Planner,
    request: Dispatch,
    meanwhile: Callable[[], None] | None = None,
    into: Buffers = (),
) -> list[Buffer]:
    """The outputs of this node's dispatch: those of `into`, wherever they have the right shape.

    Its capacity is larger than the whole group's if nodes are uneven.
    """
    shape, max_tokens, quant = request.shape, request.max_tokens, request.quant
    most, ranks = routed_on_node(request.group, max_tokens)
    rows, options = len(nodes.topology.clients) * max_tokens, {"max_tokens": most, "quant": quant}
    x = plan.empty((rows, request.x.shape[1]), request.x.dtype)
    ids, weights = (plan.empty((rows, shape.top_k), t) for t in (torch.int64, torch.float32))
    with plan.alongside(meanwhile):
        batch = request.x, request.topk_ids, request.topk_weights
        plan.call(_to_proxies, nodes, *batch, max_tokens, returns=[x, ids, weights])

    def dispatch_at_home(x: Tensor, ids: Tensor, weights: Tensor) -> list[Tensor]:
        batch = {"x": x, "topk_ids": _ids_at_home(nodes, ids, shape), "topk_weights": weights}
        return nodes.local.run(
            Dispatch, {**batch, "num_experts": ranks * shape.experts, **options}, flat=True
        )

    at_home = replace(
        request, group=nodes.local.group, num_experts=ranks * shape.experts, max_tokens=most
    )
    outputs = [
        given
        if given is not None and given.shape == output.shape
        else plan.empty(output.shape, output.dtype)
        for output, given in itertools.zip_longest(at_home.outputs(), into)
    ]
    plan.call(dispatch_at_home, x, ids, weights, returns=outputs)
    return outputs


def _to_proxies(
    nodes: Nodes, x: Tensor, ids: Tensor, weights: Tensor, max_tokens: int
) -> list[Tensor]:
    spare = (0, 0, 0, max_tokens - len(x))
    planes = F.pad(x, spare), F.pad(ids.long(), spare, value=-1), F.pad(weights.float(), spare)
    sizes = dict.fromkeys(range(nodes.world_size), max_tokens)
    return stages.send_to_proxies(
        nodes, [plane.resolve_neg().contiguous() for plane in planes], sizes
    )


def _ids_at_home(nodes: Nodes, ids: Tensor, shape: Shape) -> Tensor:
    """The ids of all clients, in this node's numbering. Other nodes' experts become -1."""
    exists = (ids >= 0) & (ids < shape.world * shape.experts)
    owners = nodes.ranks_at_home[torch.where(exists, ids // shape.experts, 0)]
    here = torch.where(exists & (owners >= 0), owners * shape.experts + ids % shape.experts, -1)
    # A stray id is out of range at home too. Only its own rank keeps it, for the error to name.
    clients = nodes.topology.clients
    own = slice(*shard_range(len(ids), len(clients), clients.index(nodes.rank)))
    here[own] = torch.where(exists[own], here[own], ids[own])
    return here


def _return_sums(
    nodes: Nodes,
    y: Tensor,
    routes: Routes,
    max_tokens: int,
    scale: float,
    residual: Tensor | None,
    out: Tensor,
) -> None:
    brought = len(nodes.topology.clients) * max_tokens
    handle = DispatchHandle(nodes.local.group.name, None, len(y), len(routes.rows), brought, routes)
    sums = nodes.at_home(Combine, y=y, handle=handle)
    (terms,) = stages.send_to_clients(
        nodes, [sums], dict.fromkeys(range(nodes.world_size), max_tokens)
    )
    total = fold(terms, terms.new_empty(terms.shape[1:], dtype=torch.float32))[: len(out)]
    total *= scale
    if residual is not None:
        total += residual
    out.copy_(total)
