"""The fused GEMMs' peers: a GEMM beside a collective, PyTorch's pipelines, and a GEMM alone."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from symfuse.bench.case import Call, Case
from symfuse.bench.contender import Contender, Setting, in_turn
from symfuse.bench.matmuls import Matmul, Unsummed
from symfuse.bench.slots import Slot
from symfuse.bench.team import UnavailableError


def _gemm(x: torch.Tensor, slot: Slot, out: torch.Tensor) -> Call:
    return functools.partial(torch.mm, x, slot["weight"].T, out=out)


def beside_collective(case: Matmul, collective: Callable[..., object], slot: Slot) -> Call:
    """`collective(out, x)` is the case's all-gather or reduce-scatter."""
    x, whole, out = slot["x"], slot["whole"], slot["out"]
    if case.gathers:
        return in_turn([lambda: collective(whole, x), _gemm(whole, slot, out)], out)
    return in_turn([_gemm(x, slot, whole), lambda: collective(out, whole)], out)


def before_all_reduce(all_reduce: Callable[[torch.Tensor], object], slot: Slot) -> Call:
    out = slot["out"]
    return in_turn([_gemm(slot["x"], slot, out), lambda: all_reduce(out)], out)


def pipelined(case: Matmul, group: str, slot: Slot) -> Call:
    """The operators behind PyTorch's asynchronous tensor parallelism."""
    ops: Any = torch.ops.symm_mem
    x, weight = slot["x"], slot["weight"].T
    if case.gathers:
        return lambda: ops.fused_all_gather_matmul(x, [weight], 0, group, return_A=False)[1][0]
    return lambda: ops.fused_matmul_reduce_scatter(x, weight, "sum", 0, group)


class BareGemm(Contender):
    """No peer but a reference: each rank's GEMM, with no communication at all."""

    def __init__(self, arena: torch.Tensor) -> None:
        self.arena = arena

    def settings(self, case: Case) -> dict[str, Setting]:
        if not isinstance(case, Matmul):
            raise UnavailableError("it has no such operation")
        return {"mm": functools.partial(self._bind, case)}

    def _bind(self, case: Matmul, slot: Slot) -> Call:
        if case.gathers:
            return _gemm(slot["whole"].copy_(case.left(case.rank)), slot, slot["out"])
        return in_turn([_gemm(slot["x"], slot, slot["whole"])], Unsummed(slot["whole"]))
