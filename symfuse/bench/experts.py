"""The shared experts as a case."""

import functools

import torch
import torch.nn.functional as F

import symfuse
from symfuse.bench import weights
from symfuse.bench.case import Call, Case, Trial
from symfuse.bench.options import Options
from symfuse.bench.slots import Slot, Spec
from symfuse.bench.team import Team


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
            self.inputs |= weights.specs(name, Spec(shape, self.dtype), self.quant, self.device)

    @property
    def memory_bytes(self) -> int:
        """The weights, and this rank's rows: `x` is read, and `out` is read and written."""
        return super().memory_bytes - 2 * self.size + 3 * self.size // self.world_size

    def trial(self) -> Trial:
        x = self.noise(*self.whole.shape).flip(1)  # or else some rows of w1 would be rows of x
        inputs = {"x": x, "out": x.flip(0) / 8}
        for name, shape in self._shapes.items():
            inputs |= weights.encoded(name, self.noise(*shape) * shape[2] ** -0.5, self.quant)

        expected, allowed = inputs["out"].float().clone(), torch.zeros(len(x), 1, device=x.device)
        for expert in range(self.experts):
            w1, w2 = (weights.exact(inputs, name, expert, self.quant) for name in self._shapes)
            gate, value = (x[self.own].float() @ w1.T).chunk(2, dim=1)
            expected[self.own] += (F.silu(gate) * value) @ w2.T
        largest = expected[self.own].abs().amax(1, keepdim=True)
        allowed[self.own] = weights.tolerance(self.quant) * largest
        return Trial(
            inputs, lambda out: out.numel() - int(((out - expected).abs() <= allowed).sum())
        )

    def ours(self, slot: Slot, ctx: symfuse.Context, algorithm: str | None) -> Call:
        experts = symfuse.Experts(
            slot["w1"], slot["w2"], w1_scale=slot.get("w1_scale"), w2_scale=slot.get("w2_scale")
        )
        return functools.partial(symfuse.shared_expert, slot["x"], experts, ctx, out=slot["out"])
