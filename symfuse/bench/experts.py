"""The shared experts as a case."""

import functools

import torch
import torch.nn.functional as F

import symfuse
from symfuse.bench.case import Call, Case, Trial
from symfuse.bench.formats import decode
from symfuse.bench.options import Options
from symfuse.bench.slots import Slot, Spec
from symfuse.bench.team import Team
from symfuse.runtime.sizes import ceil_div


class SharedExpert(Case):
    """Gated SiLU experts on `rows` rows a rank. Weights are inputs, so they rotate and are cold."""

    rows: int
    hidden: int

    def __init__(self, operation: str, options: Options, team: Team, rows: int) -> None:
        super().__init__(operation, options, team)
        self.rows, self.hidden, self.quant = rows, options.hidden, options.weights
        self.experts = options.shared_experts
        self.inner = options.intermediate or (2048 if team.on_gpu else 64)
        self.note = f"{operation}: E = {self.experts}, I = {self.inner}; rows are each rank's."
        self.own = slice(self.rank * rows, (self.rank + 1) * rows)
        self.whole = Spec((self.world_size * rows, self.hidden), self.dtype)
        self.size, self.count = self.whole.nbytes, self.world_size * rows * self.hidden
        self._shapes = {
            "w1": (self.experts, 2 * self.inner, self.hidden),
            "w2": (self.experts, self.hidden, self.inner),
        }
        self.inputs = {"x": self.whole, "out": self.whole}
        for name, shape in self._shapes.items():
            self.inputs |= self._weight_specs(name, shape)

    def _weight_specs(self, name: str, shape: tuple[int, int, int]) -> dict[str, Spec]:
        if self.quant is None:
            return {name: Spec(shape, self.dtype)}
        count, rows, width = shape
        values, scales = symfuse.quantize_experts(self.noise(1, 1, width), self.quant)
        scale_rows = ceil_div(rows, 128) if self.quant == "fp8_per_block" else rows
        scale_shape = (count, scale_rows, scales.shape[2]) if scales.dim() > 1 else (count,)
        return {
            name: Spec((count, rows, values.shape[2]), values.dtype),
            f"{name}_scale": Spec(scale_shape, scales.dtype),
        }

    @property
    def memory_bytes(self) -> int:
        """The weights, and this rank's rows: `x` is read, and `out` is read and written."""
        weights = super().memory_bytes - 2 * self.size
        return weights + 3 * self.size // self.world_size

    def trial(self) -> Trial:
        x = self.noise(*self.whole.shape).flip(1)  # or else some rows of w1 would be rows of x
        inputs, exact = {"x": x, "out": x.flip(0) / 8}, {}
        for name, shape in self._shapes.items():
            inputs[name] = exact[name] = self.noise(*shape) * shape[2] ** -0.5
            if self.quant:
                values, scales = symfuse.quantize_experts(inputs[name], self.quant)
                inputs |= {name: values, f"{name}_scale": scales}
                exact[name] = self._decoded(values, scales)

        expected, allowed = inputs["out"].float().clone(), torch.zeros(len(x), 1, device=x.device)
        for w1, w2 in zip(exact["w1"], exact["w2"], strict=True):
            gate, value = (x[self.own].float() @ w1.float().T).chunk(2, dim=1)
            expected[self.own] += (F.silu(gate) * value) @ w2.float().T
        # Contenders round their activations at different places, some of them to 8 bits.
        share = 2**-5 if self.quant in (None, "mxfp4") else 2**-3
        allowed[self.own] = share * expected[self.own].abs().amax(1, keepdim=True)
        return Trial(
            inputs, lambda out: out.numel() - int(((out - expected).abs() <= allowed).sum())
        )

    def _decoded(self, values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        if self.quant == "mxfp4":
            return decode(values, scales, self.quant)
        if self.quant == "fp8_per_block":
            scales = scales.repeat_interleave(128, 1)[:, : values.shape[1]]
            return decode(values, scales, "fp8_per_group")
        return values.float() * scales.view(len(values), -1, 1)

    def ours(self, slot: Slot, ctx: symfuse.Context, algorithm: str | None) -> Call:
        experts = symfuse.Experts(
            slot["w1"], slot["w2"], w1_scale=slot.get("w1_scale"), w2_scale=slot.get("w2_scale")
        )
        return functools.partial(symfuse.shared_expert, slot["x"], experts, ctx, out=slot["out"])
