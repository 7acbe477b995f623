"""Putting the fused op in the place of an all-reduce and of what follows it."""

import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from symfuse.api.tracing import OPS
from symfuse.fused.norm.all_reduce import AllReduceRmsNorm
from symfuse.fused.rows import FLOATS, MAX_HIDDEN
from symfuse.integrations.inductor import graphs
from symfuse.integrations.inductor.graphs import CAST, aten, emit, is_op, same, value, viewed_shape
from symfuse.integrations.inductor.patterns import Norm, Quantisation, split_offset
from symfuse.runtime import torch_private

FUSED_OP = OPS[AllReduceRmsNorm.__name__]
TERM_AT = [*FUSED_OP.named_defaults()].index("x")
"""Where it takes this rank's term of the sum, among its arguments after the context."""
WITHOUT_TERM = FUSED_OP.schema().partition("(")[2].replace("Tensor x, ", "", 1)
"""The end of the schema of an op that computes that term itself."""


def with_term(arguments: Sequence[Any], term: torch.Tensor) -> list[Any]:
    return [*arguments[:TERM_AT], term, *arguments[TERM_AT:]]


class Sum(NamedTuple):
    """An all-reduce."""

    x: Node
    ctx: str
    nodes: list[Node]
    """From its start to its result."""


class Site(NamedTuple):
    """`hidden = total + residual`, or `total` alone, and then the norm of `hidden`."""

    total: Sum
    to_hidden: list[Node]
    """The conversions and views after `total`, last first."""
    residual: Node | None
    hidden: Node | None
    """None if nothing uses it."""
    to_norm: list[Node]
    """Likewise, those after `hidden`."""
    norm: Norm


def _loses_precision(source: Node, ends: Collection[Node], dtype: torch.dtype) -> bool:
    """Whether anything but `ends` needs more of `source` than fits `dtype`."""
    return value(source).dtype != dtype and any(
        value(node).dtype != dtype and not (is_op(user, CAST) and value(user).dtype == dtype)
        for node, user in graphs.side_uses(source, ends)
    )


def _is_fusible(site: Site, weight: Node) -> bool:
    x, total = value(site.total.x), site.total.nodes[-1]
    if not (x.dtype in FLOATS and x.dim() and value(weight).dtype in FLOATS):
        return False
    width = value(weight).shape
    if not (same(width, x.shape[-1:]) and isinstance(width[0], int) and 0 < width[0] <= MAX_HIDDEN):
        return False
    steps = (*site.to_hidden, *site.to_norm, site.norm.output)
    if any(value(node).dtype not in (x.dtype, torch.float32) for node in steps):
        return False
    if site.residual is None:
        return True
    # The fused op does not return the bare sum, and rounds the new residual.
    residual, summand = value(site.residual), value([*site.to_hidden, total][0])
    return (
        all(len(node.users) == 1 for node in (total, *site.to_hidden))
        and (residual.dtype, residual.device) == (x.dtype, x.device)
        and same(residual.shape, summand.shape)
        and not (site.hidden and _loses_precision(site.hidden, [site.norm.output], x.dtype))
    )


def fuse(site: Site, quantisation: Quantisation | None) -> bool:
    """Rewrite `site` if that is safe. The fused op takes the all-reduce's place in the order."""
    total, norm, start = site.total, site.norm, site.total.nodes[0]
    weight, offset = split_offset(norm.weight)
    shape = viewed_shape(site.to_hidden)
    inputs: list[Any] = [weight, site.residual, *(shape or ())]
    if not (_is_fusible(site, weight) and graphs.can_hoist(inputs, start)):
        return False
    if quantisation and not graphs.can_hoist([quantisation.given], start):
        quantisation = None
    ends = (
        [node for node in (quantisation.values, quantisation.scales) if node]
        if quantisation
        else []
    )
    if _loses_precision(norm.output, ends, value(total.x).dtype):
        return False

    quant, given = (quantisation.quant, quantisation.given) if quantisation else (None, None)
    scale = (given, None) if isinstance(given, Node) else (None, given)
    keep_normed = bool(ends) and any(graphs.side_uses(norm.output, ends))
    graphs.hoist([*inputs, given], start)
    x = total.x if shape is None else emit(start, aten.reshape.default, total.x, shape)
    found = {"x": x, "weight": weight, "residual": site.residual, "eps": norm.eps}
    found |= {"weight_offset": offset, "keep_normed": keep_normed}
    arguments = FUSED_OP.named_defaults() | found
    arguments |= {"quant": quant, "quant_scale": scale[0], "quant_fixed_scale": scale[1]}
    fused = emit(
        start, torch.ops.symfuse.all_reduce_rmsnorm.default, total.ctx, *arguments.values()
    )
    results = [emit(start, operator.getitem, fused, i) for i in range(len(value(fused)))]

    normed_shape = viewed_shape(site.to_norm)
    if quantisation:
        shape = quantisation.shape or normed_shape
        graphs.replace(quantisation.values, results[0], shape)
        if quantisation.scales and not torch_private.is_erased(quantisation.scales):
            graphs.replace(quantisation.scales, results[1], shape and [*shape[:-1], 1])
    if keep_normed or not quantisation:
        graphs.replace(norm.output, results[-2], normed_shape)
    if site.hidden and not torch_private.is_erased(site.hidden):
        graphs.replace(site.hidden, results[-1])
    for node in (*norm.opaque, *site.to_hidden, *reversed(total.nodes)):
        if not torch_private.is_erased(node):
            node.graph.erase_node(node)
    for result in results:
        graphs.erase_unused(result)
    return True
