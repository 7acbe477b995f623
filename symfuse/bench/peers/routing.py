"""Expert parallelism from two collectives, compiled permutations and PyTorch's grouped GEMM.

Sizes are fixed, as a graph that replays with new routing needs, so every rank gets every token.
One thing favours it: it knows how many rows its experts get, and permutes no padding.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from symfuse.bench.case import Call
from symfuse.bench.peers.pytorch import compiled
from symfuse.bench.routing import DispatchCombine, Layer
from symfuse.bench.slots import Slot
from symfuse.runtime.sizes import round_up

Collective = Callable[[torch.Tensor, torch.Tensor], object]


def permute(
    tokens: torch.Tensor, ids: torch.Tensor, first: int, experts: int, rows: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The tokens by expert, where each expert's rows end, and each choice's row, or -1."""
    here = (ids >= first) & (ids < first + experts)
    keys = torch.where(here, ids - first, experts).flatten()
    order = keys.argsort()
    ends = (keys <= torch.arange(experts, device=ids.device)[:, None]).sum(1, dtype=torch.int32)
    places = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=ids.device))
    return tokens[order[:rows] // ids.shape[1]], ends, torch.where(here, places.view(ids.shape), -1)


def unpermute(y: torch.Tensor, places: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    terms = y[places.clamp(min=0)] * weights[..., None]
    return torch.where(places[..., None] >= 0, terms, 0).sum(1).to(y.dtype)


def activate(up: torch.Tensor) -> torch.Tensor:
    gate, value = up.chunk(2, dim=-1)
    return F.silu(gate) * value


def _experts(case: DispatchCombine) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The routed experts, and a step that adds the shared ones to the result."""
    if not isinstance(case, Layer):
        return lambda grouped, _: grouped, lambda _, out: out
    (w1, w2), (up, down) = case.stacks()
    up, down = up.flatten(0, 1), down.transpose(0, 1).flatten(1)
    gate = compiled(activate, case)

    def routed(grouped: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        return F.grouped_mm(gate(F.grouped_mm(grouped, w1.mT, offs=ends)), w2.mT, offs=ends)

    def shared(x: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        hidden = gate((x @ up.T).unflatten(1, (case.shared_experts, -1)))
        return out.addmm_(hidden.flatten(1), down.T)

    return routed, shared


def _layer(
    case: DispatchCombine, slot: Slot, copies: int, send: Collective, back: Collective
) -> Call:
    """A token, its ids and its weights share a row of the wire, and so one collective."""
    parts = [slot[name] for name in ("x", "ids", "weights")]
    widths = [round_up(part[0].nbytes, 16) for part in parts]

    def wire(count: int) -> tuple[torch.Tensor, list[torch.Tensor]]:
        whole = torch.empty(count * case.rows, sum(widths), dtype=torch.uint8, device=case.device)
        fields = zip(whole.split(widths, dim=1), parts, strict=True)
        return whole, [field.view(part.dtype)[:, : part.shape[1]] for field, part in fields]

    (outgoing, fields), (incoming, (tokens, ids, weights)) = wire(copies), wire(case.world_size)
    rows = max(int((case.ids // case.own_experts == case.rank).sum()), 1)
    sort, total = (compiled(step, case) for step in (permute, unpermute))
    routed, shared = _experts(case)

    def call() -> torch.Tensor:
        for field, part in zip(fields, parts, strict=True):
            field.unflatten(0, (copies, -1)).copy_(part)
        send(incoming, outgoing)
        first = case.rank * case.own_experts
        grouped, ends, places = sort(tokens, ids, first, case.own_experts, rows)
        back(slot["out"], total(routed(grouped, ends), places, weights))
        return shared(slot["x"], slot["out"])

    return call


def by_all_to_all(case: DispatchCombine, group: Any, slot: Slot) -> Call:
    def send(out: torch.Tensor, x: torch.Tensor) -> None:
        dist.all_to_all_single(out, x, group=group)

    def back(out: torch.Tensor, sums: torch.Tensor) -> None:
        send(received := torch.empty_like(sums), sums)
        torch.sum(received.unflatten(0, (case.world_size, -1)), 0, out=out)

    return _layer(case, slot, case.world_size, send, back)


def by_all_gather(
    case: DispatchCombine, all_gather: Collective, reduce_scatter: Collective, slot: Slot
) -> Call:
    return _layer(case, slot, 1, all_gather, reduce_scatter)
