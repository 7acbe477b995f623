"""Putting the op of `moe_ending.py` in the place of an MoE layer and the fused norm after it."""

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from symfuse.integrations.inductor import graphs
from symfuse.integrations.inductor.graphs import VIEWS, aten, is_op, operands, same, value
from symfuse.integrations.inductor.rewrite import TERM_AT
from symfuse.integrations.vllm.moe_ending import LAYER_ARGUMENTS


class _Layer(NamedTuple):
    """It gives this rank's term, `scale * routed + shared`."""

    arguments: dict[str, Any]
    has_shared: bool
    scale: float
    nodes: list[Node]
    """From that term back to vLLM's op."""


def fuse_layers(graph: Graph) -> None:
    fused_norm = torch.ops.symfuse.all_reduce_rmsnorm.default
    for norm in graph.find_nodes(op="call_function", target=fused_norm):
        ctx, *options = norm.args
        layer = _layer_of(options.pop(TERM_AT))
        if layer and _is_fusible(layer, norm, options):
            graphs.hoist(options, call := layer.nodes[-1])
            given = [layer.arguments[name] for name in LAYER_ARGUMENTS]
            arguments = *given, layer.has_shared, layer.scale, ctx, *options
            with graph.inserting_before(call):
                fused = graph.call_function(torch.ops.symfuse_vllm.moe_rmsnorm.default, arguments)
            fused.meta["val"] = value(norm)
            norm.replace_all_uses_with(fused)
            for node in (norm, *layer.nodes):
                graph.erase_node(node)


def _is_fusible(layer: _Layer, norm: Node, options: list[Any]) -> bool:
    """Nothing else uses a step on the way, and the layer neither pads nor converts its rows."""
    tokens, term = value(layer.arguments["hidden_states"]), value(layer.nodes[0])
    inside = {norm, *layer.nodes}
    return (
        (tokens.dim(), tokens.dtype) == (2, term.dtype)
        and same(tokens.shape, term.shape)
        and all(inside.issuperset(node.users) for node in layer.nodes)
        and inside.isdisjoint(it for it in options if isinstance(it, Node))
        and graphs.can_hoist(options, layer.nodes[-1])
    )


def _layer_of(term: Any) -> _Layer | None:
    if is_op(term, *VIEWS):
        layer = _layer_of(term.args[0])
        return layer and layer._replace(nodes=[term, *layer.nodes])
    for shared, routed in graphs.either_way(term, aten.add):
        scale, steps = _scaled(routed)
        call = _source(steps[-1], 1)
        if is_op(call, torch.ops.vllm.moe_forward_shared) and _source(shared, 0) is call:
            arguments = dict(zip(LAYER_ARGUMENTS, call.args, strict=False)) | call.kwargs
            return _Layer(arguments, True, scale, [term, shared, *steps, call])
    scale, steps = _scaled(term)
    call = _source(steps[-1], 0)
    # This op is declared to write to the tokens, so the graph has it in its functional form.
    if is_op(call, torch.ops.higher_order.auto_functionalized):
        if call.args[0] is torch.ops.vllm.moe_forward.default:
            return _Layer(call.kwargs, False, scale, [*steps, call])
    return None


def _scaled(node: Any) -> tuple[float, list[Any]]:
    """A factor, and the steps from `node` back to what it multiplies."""
    match operands(node, aten.mul):
        case (routed, float(scale) | int(scale)):
            return float(scale), [node, routed]
    return 1.0, [node]


def _source(node: Any, index: int) -> Any:
    """The call of which `node` is that result."""
    match operands(node, operator.getitem):
        case (call, found) if found == index:
            return call
    return None
