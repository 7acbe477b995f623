"""DeepGEMM's two grouped GEMMs with nothing around them. `vllm.py` has its whole layer."""

import contextlib
import functools
import importlib
from typing import Any

import torch

import symfuse
from symfuse.bench.case import Call, Case
from symfuse.bench.contender import Contender, Setting, in_turn
from symfuse.bench.layers import MoeLayer
from symfuse.bench.peers.routing import activate, permute, unpermute
from symfuse.bench.slots import Slot
from symfuse.bench.team import UnavailableError
from symfuse.runtime.sizes import ceil_div


def find() -> Any:
    """The package, or else the copy in vLLM's wheel."""
    for name in ("deep_gemm", "vllm.third_party.deep_gemm"):
        with contextlib.suppress(ModuleNotFoundError):
            return importlib.import_module(name)
    raise UnavailableError("neither it nor vLLM, which has a copy, is installed")


def blocked_layer(case: Case) -> MoeLayer:
    if not isinstance(case, MoeLayer):
        raise UnavailableError("it has no such operation")
    if (case.quant, case.dtype) != ("fp8_per_block", torch.bfloat16):
        raise UnavailableError("it is compared on fp8_per_block weights and bfloat16 tokens only")
    if case.hidden % 128 or case.shape.inner % 128:
        raise UnavailableError("its block scales need sizes that are multiples of 128")
    return case


class BareDeepGemm(Contender):
    """No peer but a reference: its rows are sorted and quantised ahead, and summed afterwards."""

    def __init__(self, library: Any, arena: torch.Tensor) -> None:
        self._library, self.arena = library, arena
        self._alignment: int = library.get_mk_alignment_for_contiguous_layout()
        library.set_pdl(True)

    def settings(self, case: Case) -> dict[str, Setting]:
        case = blocked_layer(case)
        layouts = ["contiguous"]
        if case.ids.numel() <= case.shape.experts * self._alignment:  # It is meant for decoding.
            layouts.append("masked")
        return {layout: functools.partial(self._bind, case, layout) for layout in layouts}

    def _bind(self, case: MoeLayer, layout: str, slot: Slot) -> Call:
        experts, routed, device = case.shape.experts, case.ids.numel(), case.device
        rows, ends, places = permute(slot["x"], slot["ids"], 0, experts, routed)
        counts = ends.diff(prepend=ends.new_zeros(1))
        room = -(-counts // self._alignment) * self._alignment
        if layout == "masked":
            room = room.max().expand(experts)
        owners = torch.arange(experts, device=device).repeat_interleave(counts)
        gaps = (room - counts).cumsum(0) - (room - counts)  # the padding before each expert
        padded = torch.arange(routed, device=device) + gaps[owners]

        shape: tuple[int, ...] = (int(room.sum()),)
        x = rows.new_zeros(*shape, case.hidden).index_copy_(0, padded, rows)
        if layout == "masked":
            shape, gemm = (experts, int(room[0])), self._library.m_grouped_fp8_gemm_nt_masked
            groups: tuple[Any, ...] = counts, ceil_div(routed, experts)
        else:
            gemm = self._library.m_grouped_fp8_gemm_nt_contiguous
            groups = (counts.new_full(shape, -1).index_copy_(0, padded, owners.int()),)

        def bound(left: torch.Tensor, name: str) -> tuple[Call, torch.Tensor]:
            values, scales = symfuse.quantize(left.view(*shape, -1), "fp8_per_group")
            scales = scales.mT.contiguous().mT  # or else it would transpose them in every call
            right, out = (
                (slot[name], slot[f"{name}_scale"]),
                x.new_zeros(*shape, len(slot[name][0])),
            )
            return functools.partial(gemm, (values, scales), right, out, *groups), out

        up, gate_and_up = bound(x, "w1")
        up()
        down, y = bound(activate(gate_and_up), "w2")
        finish = functools.partial(unpermute, y.flatten(0, -2), padded[places], slot["weights"])
        return in_turn([up, down], finish)
