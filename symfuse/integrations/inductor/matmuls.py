"""A linear layer and the fused norm after it as one op, for `matmul_all_reduce`.

A graph may serve every batch size, so the op decides in each call. Where the overlapped kernel does
not win, it makes the very calls that the graph had before.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from symfuse.api.context import Context
from symfuse.fused.matmul.all_reduce import LinearAllReduce, ever_overlaps, overlaps
from symfuse.fused.matmul.local import torch_gemm
from symfuse.integrations.inductor import graphs
from symfuse.integrations.inductor.graphs import VIEWS, aten, emit, is_op, operands, same, value
from symfuse.integrations.inductor.rewrite import FUSED_OP, TERM_AT, WITHOUT_TERM, with_term
from symfuse.integrations.ops import context, lower_as_collective
from symfuse.integrations.pooling import pooling
from symfuse.runtime.calls.node import NodeExecutor
from symfuse.runtime.torch_private import never_compiled


def may_overlap(ctx: Context) -> bool:
    return isinstance(ctx._executor, NodeExecutor) and ever_overlaps(ctx._executor.comm)


def fuse_linear_layers(graph: Graph) -> None:
    fused_norm = torch.ops.symfuse.all_reduce_rmsnorm.default
    for norm in graph.find_nodes(op="call_function", target=fused_norm):
        ctx, *options = norm.args
        steps = [options.pop(TERM_AT)]
        while is_op(steps[-1], *VIEWS):
            steps.append(steps[-1].args[0])
        is_alone = all(len(step.users) == 1 and step not in options for step in steps)
        if is_alone and (layer := _linear(steps[-1])) and _keeps_rows(steps):
            x, matrix, bias = layer
            if shape := graphs.viewed_shape(steps):
                x = emit(norm, aten.reshape.default, x, [*shape[:-1], value(x).shape[1]])
            op = torch.ops.symfuse.linear_all_reduce_rmsnorm.default
            norm.replace_all_uses_with(emit(norm, op, x, matrix, bias, ctx, *options))
            graph.erase_node(norm)
            graphs.erase_unused(steps[0])


def _keeps_rows(steps: list[Node]) -> bool:
    return (
        same(value(steps[0]).shape[-1:], value(steps[-1]).shape[-1:]) and value(steps[0]).dim() > 1
    )


def _linear(node: Node) -> tuple[Node, Node, Node | None] | None:
    """The input, the transposed weight and the bias, if the kernel can take them as they lie."""
    match operands(node, aten.mm, aten.addmm):
        case (x, matrix):
            bias = None
        case (bias, x, matrix) if same(value(bias).shape, value(node).shape[1:]):
            pass
        case _:
            return None
    weight = value(matrix).T
    is_plain = all(isinstance(size, int) for size in weight.shape) and weight.is_contiguous()
    return (
        (x, matrix, bias) if is_plain and weight.dtype in (torch.bfloat16, torch.float16) else None
    )


@never_compiled
def _run(x: Tensor, matrix: Tensor, bias: Tensor | None, name: str, *norm: Any) -> list[Tensor]:
    ctx, rows, width = context(name), math.prod(x.shape[:-1]), matrix.shape[1]
    executor, options = ctx._executor, FUSED_OP.decode(with_term(norm, x))
    if isinstance(executor, NodeExecutor) and overlaps(
        executor.comm, rows, rows * width * x.itemsize
    ):
        options |= {"weight": matrix.T, "bias": bias, "norm_weight": options["weight"]}
        return executor.run(LinearAllReduce, options, flat=True)
    term = pooling(ctx).empty(rows * width, x.dtype).view(rows, width)
    torch_gemm(term, x.flatten(0, -2), matrix.T, bias)
    options["x"] = term.view(*x.shape[:-1], width)
    return executor.run(FUSED_OP.kind, options, flat=True)


def _fake(x: Tensor, matrix: Tensor, bias: Tensor | None, name: str, *norm: Any) -> list[Tensor]:
    lower_as_collective(torch.ops.symfuse.linear_all_reduce_rmsnorm.default)
    term = x.new_empty(*x.shape[:-1], matrix.shape[1])
    return torch.ops.symfuse.all_reduce_rmsnorm(name, *with_term(norm, term))


_library = torch.library.Library("symfuse", "FRAGMENT")
_library.define(f"linear_all_reduce_rmsnorm(Tensor x, Tensor matrix, Tensor? bias, {WITHOUT_TERM}")
_library.impl("linear_all_reduce_rmsnorm", _run, "CompositeExplicitAutograd")
torch.library.register_fake("symfuse::linear_all_reduce_rmsnorm", _fake, lib=_library)
