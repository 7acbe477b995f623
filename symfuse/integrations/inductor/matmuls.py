"""A linear layer and the fused norm after it as one op, for `matmul_all_reduce`.

A graph may serve every batch size, so the op decides in each call. Where the overlapped kernel does
not win, it makes the very calls that the graph had before.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from symfuse.api.context import Context
from symfuse.fused.matmul.all_reduce import LinearAllReduce, ever_overlaps, overlaps
from symfuse.fused.matmul.local import torch_gemm
from symfuse.integrations.inductor import graphs
from symfuse.integrations.inductor.graphs import VIEWS, aten, emit, is_op, operands, same, value
from symfuse.integrations.inductor.producers import may_pool
from symfuse.integrations.inductor.rewrite import FUSED_OP, TERM_AT, WITHOUT_TERM, with_term
from symfuse.integrations.ops import context, lower_as_collective
from symfuse.integrations.pooling import pooling
from symfuse.runtime.calls.node import NodeExecutor
from symfuse.runtime.torch_private import never_compiled


def may_overlap(ctx: Context) -> bool:
    return isinstance(ctx._executor, NodeExecutor) and ever_overlaps(ctx._executor.comm)


class _Linear(NamedTuple):
    x: Node
    matrix: Node
    """The weight, transposed."""
    bias: Node | None
    shape: list[Any] | None = None
    """Of its result, if that is viewed."""


def fuse_linear_layers(graph: Graph) -> None:
    fused_norm = torch.ops.symfuse.all_reduce_rmsnorm.default
    for norm in graph.find_nodes(op="call_function", target=fused_norm):
        ctx, *options = norm.args
        term = options.pop(TERM_AT)
        if term not in options and (layer := _linear(term)) and _suits_the_kernel(layer):
            x, matrix, bias, shape = layer
            if shape:
                x = emit(norm, aten.reshape.default, x, [*shape[:-1], value(matrix).shape[0]])
            op = torch.ops.symfuse.linear_all_reduce_rmsnorm.default
            norm.replace_all_uses_with(emit(norm, op, x, matrix, bias, may_pool(), ctx, *options))
            graph.erase_node(norm)
            graphs.erase_unused(term)


def _linear(node: Any) -> _Linear | None:
    """The layer that gives `node`, if nothing else uses a step of it."""
    if not graphs.is_tensor(node) or len(node.users) > 1 or value(node).dim() < 2:
        return None
    if is_op(node, *VIEWS) and same(value(node).shape[-1], value(node.args[0]).shape[-1]):
        layer = _linear(node.args[0])
        return layer and layer._replace(shape=graphs.viewed_shape([node]))
    for product, bias in graphs.either_way(node, aten.add):
        if (layer := _linear(product)) and layer.bias is None and _is_bias(bias, product):
            return layer._replace(bias=bias)
    match operands(node, aten.mm, aten.addmm):
        case (x, matrix):
            return _Linear(x, matrix, None)
        case (bias, x, matrix) if _is_bias(bias, node):
            return _Linear(x, matrix, bias)
    return None


def _is_bias(bias: Any, result: Node) -> bool:
    return (
        graphs.is_tensor(bias)
        and value(bias).dtype == value(result).dtype
        and same(value(bias).shape, value(result).shape[-1:])
    )


def _suits_the_kernel(layer: _Linear) -> bool:
    """It would have to copy any other weight in every call."""
    weight = value(layer.matrix).T
    return (
        weight.dtype in (torch.bfloat16, torch.float16)
        and all(isinstance(size, int) for size in weight.shape)
        and weight.is_contiguous()
    )


@never_compiled
def _run(
    x: Tensor, matrix: Tensor, bias: Tensor | None, pooled: bool, name: str, *norm: Any
) -> list[Tensor]:
    ctx, rows, width = context(name), math.prod(x.shape[:-1]), matrix.shape[1]
    executor, options = ctx._executor, FUSED_OP.decode(with_term(norm, x))
    if isinstance(executor, NodeExecutor) and overlaps(
        executor.comm, rows, rows * width * x.itemsize
    ):
        options |= {"weight": matrix.T, "bias": bias, "norm_weight": options["weight"]}
        return executor.run(LinearAllReduce, options, flat=True)
    term = pooling(ctx).empty(rows * width, x.dtype) if pooled else x.new_empty(rows * width)
    torch_gemm(term.view(rows, width), x.flatten(0, -2), matrix.T, bias)
    options["x"] = term.view(*x.shape[:-1], width)
    return executor.run(FUSED_OP.kind, options, flat=True)


def _fake(
    x: Tensor, matrix: Tensor, bias: Tensor | None, pooled: bool, name: str, *norm: Any
) -> list[Tensor]:
    lower_as_collective(torch.ops.symfuse.linear_all_reduce_rmsnorm.default)
    term = x.new_empty(*x.shape[:-1], matrix.shape[1])
    return torch.ops.symfuse.all_reduce_rmsnorm(name, *with_term(norm, term))


_library = torch.library.Library("symfuse", "FRAGMENT")
_LAYER = "Tensor x, Tensor matrix, Tensor? bias, bool pooled"
_library.define(f"linear_all_reduce_rmsnorm({_LAYER}, {WITHOUT_TERM}")
_library.impl("linear_all_reduce_rmsnorm", _run, "CompositeExplicitAutograd")
torch.library.register_fake("symfuse::linear_all_reduce_rmsnorm", _fake, lib=_library)
