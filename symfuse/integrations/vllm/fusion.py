"""The fusion pass, for vLLM's own all-reduce and norm ops."""

import operator
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch.fx import Graph, Node
from vllm.compilation.passes import inductor_pass

from symfuse.api.context import by_name
from symfuse.integrations.inductor import FusionPass
from symfuse.integrations.inductor.graphs import is_op, value
from symfuse.integrations.inductor.matmuls import may_overlap
from symfuse.integrations.inductor.patterns import Norm
from symfuse.integrations.inductor.rewrite import Site, Sum
from symfuse.integrations.serving.calls import can_reduce
from symfuse.integrations.vllm import moe
from symfuse.integrations.vllm.moe_rewrite import fuse_layers
from symfuse.integrations.vllm.server import PREFIX, server
from symfuse.runtime import torch_private

_OPS = {
    ("vllm", "all_reduce"): {"tensor", "group_name"},
    ("vllm_ir", "rms_norm"): {"x", "weight", "epsilon"},
    ("vllm_ir", "fused_add_rms_norm"): {"x", "x_residual", "weight", "epsilon"},
}
"""The ops that the pass looks for, and the arguments that it reads."""


@cache
def _is_usable(namespace: str, name: str) -> bool:
    op = getattr(getattr(torch.ops, namespace), name, None)
    has = {argument.name for argument in torch_private.schema(op.default).arguments} if op else ()
    if missing := _OPS[namespace, name].difference(has):
        problem = f"it has no argument {min(missing)}" if op else "there is no such op"
        server.warn_of_moved(f"torch.ops.{namespace}.{name}", problem)
    return not missing


def _arguments(node: Any, namespace: str, name: str) -> dict[str, Any]:
    """By their names, if `node` calls that op."""
    if not _is_usable(namespace, name):
        return {}
    is_overload = isinstance(node.target, torch_private.OpOverload)
    schema = torch_private.schema(node.target) if is_overload else None
    if schema is None or schema.name != f"{namespace}::{name}" or schema.overload_name:
        return {}
    return dict(zip((a.name for a in schema.arguments), node.args, strict=False)) | node.kwargs


def _norm_of(output: Node, op: Node, arguments: dict[str, Any]) -> Norm | None:
    if arguments.get("weight") is None or arguments.get("variance_size") is not None:
        return None
    return Norm(output, arguments["x"], arguments["weight"], arguments["epsilon"], (op,))


class VllmFusionPass(FusionPass, inductor_pass.InductorPass):  # type: ignore[misc]
    """vLLM has room for one pass of a user's, so this one runs that after itself."""

    def __init__(self, users_pass: Any = None) -> None:
        self._users_pass = users_pass

    def _takes_matmuls(self) -> bool:
        """vLLM's ranks have the same layers."""
        return any(may_overlap(ctx) for name, ctx in by_name.items() if name.startswith(PREFIX))

    def _rewrite(self, graph: Graph) -> None:
        super()._rewrite(graph)
        if moe.ending:
            fuse_layers(graph)
        if users := self._users_pass:
            context = inductor_pass._pass_context  # None in some modes.
            if context is None or users.is_applicable_for_range(context.compile_range):
                users(graph)

    def uuid(self) -> str:
        served = sorted(name for name in by_name if name.startswith(PREFIX))
        users = self._users_pass and self._users_pass.uuid()
        facts = {"groups": served, "moe": (moe.is_on(), bool(moe.ending)), "then": users}
        return self.hash_dict({"sources": super().uuid(), **facts})

    def _sum(self, node: Node) -> Sum | None:
        if arguments := _arguments(node, "vllm", "all_reduce"):
            x, name = arguments["tensor"], PREFIX + arguments["group_name"]
            if name in by_name and can_reduce(by_name[name], value(x)):
                return Sum(x, name, [node])
        return None

    def _norm(self, node: Node) -> Norm | None:
        return _norm_of(node, node, _arguments(node, "vllm_ir", "rms_norm")) or super()._norm(node)

    def _sites(self, node: Node) -> Iterator[Site]:
        arguments = _arguments(node, "vllm_ir", "fused_add_rms_norm")
        if not arguments:
            yield from super()._sites(node)
            return
        results = {user.args[1]: user for user in node.users if is_op(user, operator.getitem)}
        if len(results) == len(node.users) and 0 in results:
            if norm := _norm_of(results[0], node, arguments):
                summand, residual = arguments["x"], arguments["x_residual"]
                yield from self._with_residual(summand, residual, results.get(1), [], norm)
