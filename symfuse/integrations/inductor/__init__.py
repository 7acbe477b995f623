"""An Inductor pass that fuses all-reduce, residual, RMSNorm and fp8 quantisation."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch.fx import Graph, Node

from symfuse.integrations.backend.group import Group
from symfuse.integrations.inductor import graphs
from symfuse.integrations.inductor.graphs import WAIT, aten, operands, uncast, unwrap, value
from symfuse.integrations.inductor.patterns import Norm, match_norm, match_quantisation
from symfuse.integrations.inductor.rewrite import FUSED_OP, Site, Sum, fuse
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
    """Turns an all-reduce on a "symfuse" group, and the norm after it, into `all_reduce_rmsnorm`.

    `torch.compile(model, options={"post_grad_custom_post_pass": FusionPass()})`
    """

    def __call__(self, graph: Graph) -> None:
        found = filter(None, map(match_quantisation, graph.nodes))
        quantisations = {quantisation.source: quantisation for quantisation in found}
        count = 0
        for node in list(graph.nodes):
            for site in () if torch_private.is_erased(node) else self._sites(node):
                if fuse(site, quantisations.get(site.norm.output)):
                    count += 1
                    break
        _logger.info("fused %d all-reduces with their norms", count)

    def uuid(self) -> Any:
        """Inductor's cache key. A graph that was fused for one set of groups is not for another."""
        sources = sorted(map(str, Path(__file__).parents[1].glob("*/*.py")))
        facts = sorted(_served_groups().items()), FUSED_OP.schema()
        return torch_private.hash_files(tuple(sources), extra=repr(facts)).hex()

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
