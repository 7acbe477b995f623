"""An Inductor pass that fuses all-reduce, residual, RMSNorm and fp8 quantisation."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, Node

from symfuse.integrations import pooling
from symfuse.integrations.backend.group import Group
from symfuse.integrations.inductor import graphs
from symfuse.integrations.inductor.graphs import WAIT, aten, is_op, operands, uncast, unwrap, value
from symfuse.integrations.inductor.matmuls import fuse_linear_layers
from symfuse.integrations.inductor.patterns import Norm, match_norm, match_quantisation
from symfuse.integrations.inductor.producers import leaves_graph, pool_input
from symfuse.integrations.inductor.rewrite import FUSED_OP, TERM_AT, Site, Sum, fuse
from symfuse.integrations.ops import GROUP_PREFIX
from symfuse.runtime import torch_private

__all__ = ["FusionPass"]

_logger = logging.getLogger(__name__)
_ALL_REDUCE: Any = torch_private.functional_sum


def _served_groups() -> dict[str, str]:
    """The groups that run on symfuse's kernels, by name, and the type of their device."""
    groups = torch_private.world.pg_names.items()
    return {name: g.device_type for g, name in groups if isinstance(g, Group) and g.device_type}


class FusionPass(torch_private.CustomGraphPass):  # type: ignore[misc]
    """An Inductor pass that turns an all-reduce and the norm after it into `all_reduce_rmsnorm`.

    Give it to `torch.compile` as `options={"post_grad_custom_post_pass": FusionPass()}`. The model
    needs no change, but its group must be one of the `"symfuse"` backend. The pass finds these
    steps, with conversions and views that keep rows whole between them:

    1. A `SUM` in bf16, fp16 or fp32, by `dist.all_reduce`, a functional collective or DTensor.
    2. Optionally, the addition of a residual of the same shape and dtype. It may differ between
       ranks.
    3. An RMSNorm with a weight: `F.rms_norm`, `nn.RMSNorm`, Llama's, Gemma's, or another that
       multiplies by `rsqrt` or divides by `sqrt`.
    4. Optionally, `(y / scale).clamp(-448, 448).to(e4m3)`, or the same with `1 / scale`. The scale
       is one number, or `(amax / 448).clamp(min=1 / (448 * 512))` of each row or each 128 elements.
       Any other quantisation stays behind the fused norm.

    Results round as the fused operation does, so their last bits may change. An all-reduce is left
    alone in these cases:

    - Both the bare sum and the sum with the residual are used.
    - The model keeps a 16-bit sum's new residual, or its norm, in fp32. PyTorch 2.11 erases a
      conversion to 16 bits that is followed by one back to fp32, so there a model that adds its
      residuals in fp32 looks like this too.
    - The residual or the weight needs a later collective.
    - The norm is not over the whole last dimension.

    Fused or not, an all-reduce or reduce-scatter of 8 MiB or more gets its input in the context's
    pool, where the peers read it in place. That takes an input which Inductor allocates and
    nothing else uses, and a mode without Inductor's own CUDA graphs. If the heap has no room, the
    input is an ordinary tensor.

    The logger `symfuse.integrations.inductor` gives each graph's count of fusions at `INFO`.

    Args:
        matmuls: Also take a 16-bit linear layer that comes straight before a fused all-reduce. At
            the sizes where `matmul_all_reduce` picks its overlapped kernel, that then runs both. A
            site must have such a layer on all ranks or on none, or they get a `MismatchError`.
    """

    _matmuls = False  # For a subclass that has its own `__init__`.

    def __init__(self, *, matmuls: bool = False) -> None:
        self._matmuls = matmuls

    def __call__(self, graph: Graph) -> None:
        self._rewrite(graph)
        if self._takes_matmuls():
            fuse_linear_layers(graph)
        for node in list(graph.nodes):
            self._pool_input_of(node)

    def _takes_matmuls(self) -> bool:
        return self._matmuls

    def _rewrite(self, graph: Graph) -> None:
        found = filter(None, map(match_quantisation, graph.nodes))
        quantisations = {quantisation.source: quantisation for quantisation in found}
        count = 0
        for node in list(graph.nodes):
            for site in () if torch_private.is_erased(node) else self._sites(node):
                if fuse(site, quantisations.get(site.norm.output)):
                    count += 1
                    break
        _logger.info("fused %d all-reduces with their norms", count)

    def _pool_input_of(self, node: Any) -> None:
        if is_op(node, torch.ops.symfuse.all_reduce_rmsnorm):
            ctx, *arguments = node.args
            pool_input(node, arguments[TERM_AT], ctx)
        elif total := self._sum(node):
            # One that has a wait may work in place, and Inductor would copy its result out.
            if not (is_op(node, WAIT) and leaves_graph(node)):
                pool_input(total.nodes[0], total.x, total.ctx)
        elif scatter := operands(node, torch_private.functional_scatter):
            x, *_, name = scatter
            if _served_groups().get(name) == value(x).device.type:
                pool_input(node, x, GROUP_PREFIX + name)

    def uuid(self) -> Any:
        """Inductor's cache key. A graph that was fused for one set of groups is not for another."""
        sources = sorted(map(str, Path(__file__).parents[1].glob("*/*.py")))
        facts = sorted(_served_groups().items()), FUSED_OP.schema(), pooling.LEAST_BYTES
        extra = repr((facts, self._takes_matmuls()))
        return torch_private.hash_files(tuple(sources), extra=extra).hex()

    def _sum(self, node: Node) -> Sum | None:
        """The all-reduce whose result `node` is."""
        for start in operands(node, WAIT):
            match operands(start, _ALL_REDUCE):
                case (x, "sum", str(name)) if _served_groups().get(name) == value(x).device.type:
                    return (
                        Sum(x, GROUP_PREFIX + name, [start, node])
                        if len(start.users) == 1
                        else None
                    )
        return None

    def _norm(self, node: Node) -> Norm | None:
        return match_norm(node)

    def _sites(self, node: Node) -> Iterator[Site]:
        """The ways in which `node` may end an all-reduce and a norm."""
        if norm := self._norm(node):
            *to_norm, hidden = unwrap(norm.input)
            if total := self._sum(hidden):
                yield Site(total, [], None, hidden, to_norm, norm)
            for summand, residual in graphs.either_way(hidden, aten.add):
                yield from self._with_residual(summand, residual, hidden, to_norm, norm)

    def _with_residual(
        self, summand: Any, residual: Any, hidden: Node | None, to_norm: list[Node], norm: Norm
    ) -> Iterator[Site]:
        *to_hidden, result = unwrap(summand)
        if graphs.is_tensor(residual) and residual is not summand and (total := self._sum(result)):
            if value(residual).dtype != value(total.x).dtype:
                residual = uncast(residual)
            yield Site(total, to_hidden, residual, hidden, to_norm, norm)
