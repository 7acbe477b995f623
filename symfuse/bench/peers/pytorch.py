"""The shared experts in PyTorch: cuBLAS or scaled GEMMs, with compiled steps between them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from symfuse.bench.case import Call, Case
from symfuse.bench.contender import Contender, Setting
from symfuse.bench.experts import SharedExpert
from symfuse.bench.slots import Slot
from symfuse.bench.team import UnavailableError
from symfuse.runtime import torch_private


class PyTorch(Contender):
    """It may rearrange its weights ahead of the calls. Each slot has its own, so they stay cold."""

    def __init__(self, arena: torch.Tensor) -> None:
        self.arena = arena

    def settings(self, case: Case) -> dict[str, Setting]:
        if not isinstance(case, SharedExpert):
            raise UnavailableError("it has no such operation")
        torch.compiler.reset()  # past a few shapes, Dynamo would fall back to eager code
        if case.quant is None:
            return {"addmm": functools.partial(_plain, case)}
        if not case.quant.startswith("fp8"):
            raise UnavailableError(f"it has no scaled GEMM for {case.quant}")
        settings: dict[str, Setting] = {"scaled_mm": functools.partial(_scaled, case, False)}
        if case.quant != "fp8_per_block":
            settings["scaled_mm, fast sums"] = functools.partial(_scaled, case, True)
        return settings


def compiled(function: Callable[..., Any], case: Case) -> Callable[..., Any]:
    on_gpu = case.device.type == "cuda"
    return torch.compile(function, fullgraph=True, dynamic=False) if on_gpu else function


def _activate(up: torch.Tensor, experts: int) -> torch.Tensor:
    """From `[M, E * 2I]` to `[M, E, I]`."""
    gate, value = up.unflatten(1, (experts, 2, -1)).unbind(2)
    return F.silu(gate) * value


def _plain(case: SharedExpert, slot: Slot) -> Call:
    """Side by side, the experts are one wide MLP: two GEMMs in all."""
    x, out, activate = slot["x"][case.own], slot["out"], compiled(_activate, case)
    w1, w2 = slot["w1"].flatten(0, 1), slot["w2"].transpose(0, 1).flatten(1).contiguous()
    own = out[case.own]

    def call() -> torch.Tensor:
        own.addmm_(activate(x @ w1.T, case.experts).flatten(1), w2.T)
        return out

    return call


def _quantize(x: torch.Tensor, dtype: torch.dtype, group: int) -> tuple[torch.Tensor, torch.Tensor]:
    groups = x.float().unflatten(1, (-1, group or x.shape[1]))
    scales = groups.abs().amax(2).clamp(min=1e-10) / torch.finfo(dtype).max
    values = (groups / scales[..., None]).flatten(1).to(dtype)
    return values, scales.T.contiguous().T if group else scales


def _activate_and_quantize(
    up: torch.Tensor, experts: int, dtype: torch.dtype, group: int
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    return [_quantize(hidden, dtype, group) for hidden in _activate(up, experts).unbind(1)]


def _add(out: torch.Tensor, terms: list[torch.Tensor]) -> None:
    out += sum(terms)


def _scaled(case: SharedExpert, fast: bool, slot: Slot) -> Call:
    """One GEMM up. Down, each expert has its own scales, and so its own GEMM."""
    x, out, fp8 = slot["x"][case.own], slot["out"], slot["w1"].dtype
    group = 128 if case.quant == "fp8_per_block" else 0
    if group and (case.hidden % 512 or case.inner % 512):  # cuBLAS reads block scales in fours.
        raise UnavailableError("its block scales need sizes that are multiples of 512")
    s1, s2 = slot["w1_scale"], slot["w2_scale"]
    if case.quant == "fp8_per_tensor":  # with a scale for each token, it needs one for each channel
        s1 = s1.view(-1, 1, 1).repeat(1, 2 * case.inner, 1)
        s2 = s2.view(-1, 1, 1).repeat(1, case.hidden, 1)
    up = slot["w1"].flatten(0, 1).T, s1.flatten(0, 1).T
    downs = [(values.T, scales.T) for values, scales in zip(slot["w2"], s2, strict=True)]
    quantize, activate, add = (compiled(f, case) for f in (_quantize, _activate_and_quantize, _add))
    own = out[case.own]

    def multiply(a: tuple[torch.Tensor, ...], b: tuple[torch.Tensor, ...]) -> torch.Tensor:
        return torch_private.scaled_mm(
            a[0], b[0], a[1], b[1], out_dtype=case.dtype, use_fast_accum=fast
        )

    def call() -> torch.Tensor:
        hidden = activate(multiply(quantize(x, fp8, group), up), case.experts, fp8, group)
        add(own, list(map(multiply, hidden, downs)))
        return out

    return call
