"""The routed experts of one rank, on tokens that every rank has: tensor-parallel MoE."""

from collections.abc import Sequence
from typing import Any

import torch

from symfuse.fused.moe.combine import check_scale
from symfuse.fused.moe.experts import Experts
from symfuse.fused.moe.finalize import Terms, launch_finalize
from symfuse.fused.moe.mlp import check_experts, check_tokens, plan_routed, result_dtype
from symfuse.fused.moe.routing import MAX_EXPERTS, check_choices
from symfuse.fused.moe.sorting import plan_sort
from symfuse.runtime.calls import Buffer, Buffers, Delivery, Output, Planner, Request, check_tensor


class RoutedExperts(Request):
    name = "routed_experts"
    is_collective = False

    x: Buffer
    topk_ids: Buffer
    topk_weights: Buffer
    experts: Experts
    first_expert: int = 0
    x_scales: Buffer | None = None
    shared_output: Buffer | None = None
    routed_scale: float = 1.0
    finalize: bool = True

    @property
    def dtype(self) -> torch.dtype:
        """Of the result."""
        return result_dtype(self.x, self.shared_output, self.experts)

    def check(self) -> None:
        x, shared = self.x, self.shared_output
        check_experts("experts", self.experts, self.group, self.dtype)
        check_tokens(x, self.x_scales, self.experts)
        check_choices(x, self.topk_ids, self.topk_weights)
        check_scale("routed_scale", self.routed_scale)
        if self.topk_ids.numel() >= 2**31:
            raise ValueError(
                f"topk_ids has 2**31 choices or more: {list(self.topk_ids.shape)}. Split the batch"
            )
        if not 0 <= self.first_expert <= MAX_EXPERTS - self.experts.count:
            raise ValueError(
                f"experts have the ids from 0 to {MAX_EXPERTS - 1}, got {self.experts.count} "
                f"from first_expert={self.first_expert} on"
            )
        if shared is not None:
            check_tensor("shared_output", shared, None, dtypes=[self.dtype], shape=x.shape)
        if not self.finalize and (shared is not None or self.routed_scale != 1):
            raise ValueError(
                "with finalize=False, pass shared_output and routed_scale to "
                "moe_all_reduce_rmsnorm instead"
            )

    def _rows(self) -> list[Output]:
        tokens, top_k = self.topk_ids.shape
        y = Output("y", None, (tokens * top_k, self.x.shape[1]), self.dtype)
        return [y, Output("topk_rows", None, (tokens, top_k), torch.int32)]

    def outputs(self) -> list[Output]:
        return [Output("out", None, self.x.shape, self.dtype)] if self.finalize else self._rows()

    def plan(self, plan: Planner, outputs: Buffers) -> None:
        made = (plan.empty(output.shape, output.dtype) for output in self._rows())
        y, rows = made if self.finalize else outputs
        scales = self.x_scales and self.x_scales.expand(len(self.x), self.x_scales.shape[-1])
        own = range(self.first_expert, self.first_expert + self.experts.count)
        routed = plan_sort(plan, self.x, scales, plan.dense(self.topk_ids), own, rows)
        plan_routed(plan, routed, self.experts, y)
        if self.finalize:
            weights, shared = plan.dense(self.topk_weights), self.shared_output
            terms = Terms.of(y, rows, weights, self.routed_scale, shared and plan.dense(shared))
            launch_finalize(plan, terms, outputs[0])

    def result(self, outputs: Sequence[Any], by: Delivery) -> Any:
        return outputs[0] if self.finalize else (outputs[0], outputs[1])
