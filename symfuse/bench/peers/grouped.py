"""A layer's routed experts on PyTorch's grouped GEMM: the whole layer, and its GEMMs alone."""

import functools

import torch
import torch.nn.functional as F

from symfuse.bench.case import Call, Case
from symfuse.bench.contender import Contender, Setting
from symfuse.bench.layers import MoeLayer
from symfuse.bench.peers.pytorch import PyTorch, compiled
from symfuse.bench.peers.routing import activate, permute, unpermute
from symfuse.bench.slots import Slot
from symfuse.bench.team import UnavailableError


class PyTorchExperts(PyTorch):
    """The shared experts as in `PyTorch`, and routed ones with compiled steps around the GEMMs."""

    def settings(self, case: Case) -> dict[str, Setting]:
        if not isinstance(case, MoeLayer):
            return super().settings(case)
        _require_plain(case)
        torch.compiler.reset()  # past a few shapes, Dynamo would fall back to eager code
        return {"grouped_mm": functools.partial(_whole, case)}


class BareGroupedGemms(Contender):
    """No peer but a reference: its rows are sorted and activated ahead, and summed afterwards."""

    def __init__(self, arena: torch.Tensor) -> None:
        self.arena = arena

    def settings(self, case: Case) -> dict[str, Setting]:
        if not isinstance(case, MoeLayer):
            raise UnavailableError("it has no such operation")
        _require_plain(case)
        return {"grouped_mm": functools.partial(_bare, case)}


def _require_plain(case: MoeLayer) -> None:
    if case.quant:
        raise UnavailableError(f"its grouped GEMM is not compared on {case.quant}")
    if case.device.type == "cuda" and case.dtype != torch.bfloat16:
        raise UnavailableError("its grouped GEMM has a kernel for bfloat16 only")


def _whole(case: MoeLayer, slot: Slot) -> Call:
    sort, gate, total = (compiled(step, case) for step in (permute, activate, unpermute))
    w1, w2 = slot["w1"].mT, slot["w2"].mT

    def call() -> torch.Tensor:
        rows, ends, places = sort(slot["x"], slot["ids"], 0, len(w1), case.ids.numel())
        rows = gate(F.grouped_mm(rows, w1, offs=ends))
        return total(F.grouped_mm(rows, w2, offs=ends), places, slot["weights"])

    return call


def _bare(case: MoeLayer, slot: Slot) -> Call:
    w1, w2 = slot["w1"].mT, slot["w2"].mT
    rows, ends, places = permute(slot["x"], slot["ids"], 0, len(w1), case.ids.numel())
    up = functools.partial(F.grouped_mm, rows, w1, offs=ends)
    hidden = activate(up())

    def call() -> Call:
        up()
        y = F.grouped_mm(hidden, w2, offs=ends)
        return functools.partial(unpermute, y, places, slot["weights"])

    return call
