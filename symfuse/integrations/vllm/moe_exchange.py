"""Expert parallelism on `dispatch` and `combine`, where vLLM all-gathers and reduce-scatters.

vLLM's experts take each token once, with all its choices, and return their weighted sum. So to
`dispatch` a whole rank is one expert, and the choices travel in the token's row. The experts get
room for every token of every rank, which keeps all shapes independent of the routing.
"""

from typing import Any

import torch
from torch import Tensor

from symfuse.api.context import Context
from symfuse.api.experts import combine, dispatch
from symfuse.fused.moe.routing import MAX_TOP_K

_VECTOR_WORDS = 4


class Exchange:
    """Every rank has an equal, contiguous range of the `num_experts`."""

    def __init__(self, ctx: Context, num_experts: int) -> None:
        self._ctx, self._num_experts = ctx, num_experts
        self._own = num_experts // ctx.world_size
        ints: Any = {"dtype": torch.int32, "device": ctx.device}
        self._ranks = torch.arange(ctx.world_size, **ints)
        # Not all of vLLM's experts take the id -1, but they all skip another rank's.
        after_own = torch.arange(MAX_TOP_K, **ints) + (ctx.rank + 1) * self._own
        self._elsewhere = after_own % num_experts
        self._handle: Any = None

    def send(
        self, x: Tensor, weights: Tensor, ids: Tensor, scales: list[Tensor], max_tokens: int
    ) -> list[Tensor]:
        """The same tensors, with `world_size * max_tokens` rows. The tokens that came are first."""
        parts = [x, weights.float(), *scales, choices := ids.int()]
        words = [part.contiguous().view(torch.int32) for part in parts]
        widths = [part.shape[1] for part in words]
        widths.append(-sum(widths) % _VECTOR_WORDS)
        rows = torch.cat([*words, choices.new_empty(len(x), widths[-1])], 1)

        wanted = ((choices // self._own).unsqueeze(2) == self._ranks).any(1)
        arrived, _, count, self._handle = dispatch(
            rows.view(torch.bfloat16),  # It moves the bits as they are.
            torch.where(wanted, self._ranks, -1),
            wanted.float(),
            self._ctx,
            num_experts=self._ctx.world_size,
            max_tokens=max_tokens,
        )

        *payload, choices, _ = arrived[0].view(torch.int32).split(widths, 1)
        live = (torch.arange(len(choices), dtype=count.dtype, device=x.device) < count).unsqueeze(1)
        x, arrived_weights, *scales = (
            (plane * live).view(part.dtype) for plane, part in zip(payload, parts, strict=False)
        )
        # A dispatch that failed leaves NaN, and vLLM's kernels would take its bits for an index.
        choices = choices.clamp(-1, self._num_experts - 1)
        choices = torch.where(live, choices, self._elsewhere[: ids.shape[1]])
        return [x, arrived_weights.to(weights.dtype), choices.to(ids.dtype), *scales]

    def bring_back(self, y: Tensor, out: Tensor) -> Tensor:
        """Sum over the ranks their `y` for this rank's tokens of the last `send`."""
        handle, self._handle = self._handle, None
        return combine(y.unsqueeze(0), handle, self._ctx, out=out)
