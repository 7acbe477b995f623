"""A model's routed experts on one rank, where one GPU is the real thing, as a case."""

import functools
from typing import Any, NamedTuple

import torch

import symfuse
from symfuse.bench import weights
from symfuse.bench.case import Call, Case, Trial
from symfuse.bench.options import Options
from symfuse.bench.routing import choose_experts
from symfuse.bench.slots import Slot, Spec
from symfuse.bench.team import Team


class Shape(NamedTuple):
    experts: int
    hidden: int
    inner: int
    top_k: int
    quant: str | None = None
    as_gpt_oss: bool = False
    """With its biases and its clamped activation. The others have gated SiLU."""


SHAPES = {
    "qwen3-30b": Shape(128, 2048, 768, 8),
    "deepseek-v3": Shape(32, 7168, 2048, 8, "fp8_per_block"),  # a rank's share, of eight ranks
    "gpt-oss-20b": Shape(32, 2880, 2880, 4, "mxfp4", as_gpt_oss=True),
}
_FOR_THE_CPU = {"experts": 4, "hidden": 256, "inner": 128, "top_k": 2}
_LIMIT, _ALPHA, _BETA = 7.0, 1.702, 1.0
_GAIN = 3  # of the first GEMM, so that some of its results pass the limit


def _shape(options: Options, on_gpu: bool) -> tuple[str, Shape]:
    if options.layers:
        [name] = options.layers
        if on_gpu:
            return name, SHAPES[name]
        return f"{name} in miniature", SHAPES[name]._replace(**_FOR_THE_CPU)  # type: ignore[arg-type]
    experts = options.experts or (32 if on_gpu else 4)
    inner, top_k = options.intermediate or (2048 if on_gpu else 64), min(options.top_k, experts)
    shape = Shape(experts, options.hidden, inner, top_k, options.weights)
    return _describe(shape), shape


def _describe(shape: Shape) -> str:
    return f"top {shape.top_k} of {shape.experts} experts with {shape.inner} channels"


class MoeLayer(Case):
    """Weights are inputs, so they rotate and are cold.

    A call returns the layer's result, or a function that finishes it outside the timing.
    """

    rows: int
    hidden: int
    weighed = True

    def __init__(self, operation: str, options: Options, team: Team, rows: int) -> None:
        super().__init__(operation, options, team)
        name, shape = _shape(options, team.on_gpu)
        self.shape, self.rows, self.hidden, self.quant = shape, rows, shape.hidden, shape.quant
        self.traits += [name, f"{options.routing} routing"]
        self.note = f"{name}: {_describe(shape)}." if options.layers else None
        self.ids = choose_experts((rows,), shape.experts, shape.top_k, options.routing)

        tokens, choices = Spec((rows, self.hidden), self.dtype), (rows, shape.top_k)
        self.size, self.count = tokens.nbytes, rows * self.hidden
        self.routed_bytes = 2 * shape.top_k * self.size
        self.flops = 6 * rows * shape.top_k * shape.hidden * shape.inner
        self.in_8_bits = self.quant not in (None, "mxfp4")
        self._stacks: dict[str, Spec] = {}
        for key, size in _matrices(shape).items():
            self._stacks |= weights.specs(key, Spec(size, self.dtype), self.quant, self.device)
            if shape.as_gpt_oss:
                self._stacks[f"{key}_bias"] = Spec(size[:2], self.dtype)
        routing = {"ids": Spec(choices, torch.int32), "weights": Spec(choices, torch.float32)}
        self.inputs = {"x": tokens} | routing | self._stacks

    @property
    def read_bytes(self) -> int:
        """Of the experts, only those that a token chose."""
        each = sum(spec.nbytes for spec in self._stacks.values()) // self.shape.experts
        return super().read_bytes - each * (self.shape.experts - len(self.ids.unique()))

    @property
    def memory_bytes(self) -> int:
        return self.read_bytes + self.size

    def trial(self) -> Trial:
        ids = self.ids.to(self.device)
        shares = (3 + torch.arange(ids.numel(), device=self.device) % 5) / (5 * self.shape.top_k)
        inputs = {
            "x": self.noise(self.rows, self.hidden),
            "ids": ids,
            "weights": shares.view_as(ids),
        }
        inputs |= _experts(self.shape, self.dtype, self.device)
        exact = self._exact(inputs)
        allowed = weights.tolerance(self.quant) * exact.abs().amax(1, keepdim=True)

        def wrong(result: Any) -> int:
            out = result() if callable(result) else result
            return exact.numel() - int(((out - exact).abs() <= allowed).sum())

        return Trial(inputs, wrong)

    def _exact(self, inputs: Slot) -> torch.Tensor:
        def linear(x: torch.Tensor, name: str, expert: int) -> torch.Tensor:
            y = x @ weights.exact(inputs, name, expert, self.quant).T
            return y + inputs[f"{name}_bias"][expert] if self.shape.as_gpt_oss else y

        total = torch.zeros(self.rows, self.hidden, device=self.device)
        for expert in self.ids.unique().tolist():
            tokens, choices = (inputs["ids"] == expert).nonzero(as_tuple=True)
            gate, up = linear(inputs["x"][tokens].float(), "w1", expert).chunk(2, dim=1)
            if self.shape.as_gpt_oss:
                gate, up = gate.clamp(max=_LIMIT), up.clamp(-_LIMIT, _LIMIT)
                hidden = gate * torch.sigmoid(_ALPHA * gate) * (up + _BETA)
            else:
                hidden = gate * torch.sigmoid(gate) * up
            total[tokens] += inputs["weights"][tokens, choices, None] * linear(hidden, "w2", expert)
        return total

    def ours(self, slot: Slot, ctx: symfuse.Context, algorithm: str | None) -> Call:
        keywords: dict[str, Any] = {name: slot[name] for name in self._stacks}
        if self.shape.as_gpt_oss:
            keywords["activation"] = symfuse.Activation(limit=_LIMIT, alpha=_ALPHA, beta=_BETA)
        # The tokens travel in the format that the first GEMM takes.
        quant = "fp8_per_group" if self.quant == "fp8_per_block" else None
        if self.quant in ("fp8_per_tensor", "fp8_per_channel"):
            quant = "fp8_per_token"
        arguments = slot["x"], slot["ids"], slot["weights"], symfuse.Experts(**keywords), ctx
        return functools.partial(symfuse.moe, *arguments, max_tokens=self.rows, quant=quant)


def _matrices(shape: Shape) -> dict[str, tuple[int, int, int]]:
    return {
        "w1": (shape.experts, 2 * shape.inner, shape.hidden),
        "w2": (shape.experts, shape.hidden, shape.inner),
    }


@functools.lru_cache(maxsize=1)
def _experts(shape: Shape, dtype: torch.dtype, device: torch.device) -> Slot:
    generator = torch.Generator(device).manual_seed(1)
    normal = functools.partial(torch.randn, generator=generator, dtype=dtype, device=device)
    tensors: Slot = {}
    for name, size in _matrices(shape).items():
        gain = _GAIN if name == "w1" else 1
        tensors |= weights.encoded(name, normal(size).mul_(gain * size[2] ** -0.5), shape.quant)
        if shape.as_gpt_oss:
            tensors[f"{name}_bias"] = normal(size[:2])
    return tensors
