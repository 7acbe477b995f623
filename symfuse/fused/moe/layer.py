"""The whole expert-parallel layer: dispatch beside the shared experts, the routed ones, combine."""

from collections.abc import Callable
from functools import partial

from symfuse.fused.moe.combine import check_scale, launch_combine
from symfuse.fused.moe.dispatch import Dispatch, Dispatched
from symfuse.fused.moe.experts import Experts, experts_term, own_experts_term
from symfuse.fused.moe.mlp import check_experts, plan_routed, plan_shared
from symfuse.fused.quant.formats import QuantLike
from symfuse.fused.rows import check_rows
from symfuse.runtime.calls import Buffer, Buffers, Output, Planner, Request


class Moe(Request):
    name = "moe"
    per_rank = Dispatch.per_rank

    x: Buffer
    topk_ids: Buffer
    topk_weights: Buffer
    experts: Experts
    max_tokens: int
    shared: Experts | None = None
    routed_scale: float = 1.0
    quant: QuantLike | None = None

    @property
    def dispatch(self) -> Dispatch:
        return Dispatch(
            group=self.group,
            x=self.x,
            topk_ids=self.topk_ids,
            topk_weights=self.topk_weights,
            num_experts=self.group.world_size * self.experts.count,
            max_tokens=self.max_tokens,
            quant=self.quant,
        )

    def check(self) -> None:
        check_rows("x", self.x)
        self._check_fit("experts", self.experts)
        if self.shared is not None:
            self._check_fit("shared", self.shared)
        check_scale("routed_scale", self.routed_scale)
        self.dispatch.check()

    def _check_fit(self, name: str, experts: Experts) -> None:
        check_experts(name, experts, self.group, self.x.dtype)
        if experts.hidden != self.x.shape[-1]:
            shape = list(self.x.shape)
            raise ValueError(f"{name} takes rows of {experts.hidden}, but x has shape {shape}")

    def outputs(self) -> list[Output]:
        return [Output("out", None, self.x.shape, self.x.dtype)]

    def terms(self) -> dict[str, object]:
        both = {"experts": own_experts_term(self.experts), "shared": experts_term(self.shared)}
        return super().terms() | self.dispatch.terms() | both

    def plan_shared(self, plan: Planner, out: Buffer) -> Callable[[], None] | None:
        """For `Planner.alongside`."""
        if self.shared is None:
            return None
        return partial(plan_shared, plan, self.x, self.shared, out, accumulate=False)

    def plan_routed(self, plan: Planner, sent: Dispatched) -> Buffer:
        options = {"token_scales": sent.scales, "dtype": self.x.dtype}
        return plan_routed(plan, sent.planes[0], sent.counts, self.experts, **options)

    def plan(self, plan: Planner, outputs: Buffers) -> None:
        out, dispatch = outputs[0], self.dispatch
        buffers = [plan.empty(output.shape, output.dtype) for output in dispatch.outputs()]
        dispatch.plan(plan, buffers, meanwhile=self.plan_shared(plan, out), poison=False)
        sent, shared = Dispatched.of(buffers), None if self.shared is None else out
        launch_combine(
            plan, self.plan_routed(plan, sent), sent.routes, self.routed_scale, shared, out
        )
