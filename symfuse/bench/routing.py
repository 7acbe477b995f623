"""Expert parallelism as cases: dispatch with combine, and the whole layer."""

import functools
from typing import Any

import torch
import torch.nn.functional as F

import symfuse
from symfuse.bench.case import Call, Case, Trial
from symfuse.bench.formats import count_far, count_wrong
from symfuse.bench.options import Options
from symfuse.bench.slots import Slot, Spec
from symfuse.bench.team import Team
from symfuse.runtime.sizes import round_up

Weights = tuple[torch.Tensor, torch.Tensor]


def choose_experts(
    tokens: tuple[int, ...], experts: int, top_k: int, routing: str | None
) -> torch.Tensor:
    """Different experts for each token. If skewed, the nth most popular has the weight 1 / n."""
    generator = torch.Generator().manual_seed(0)
    draws = torch.rand(*tokens, experts, generator=generator)
    if routing == "skewed":
        draws = draws.log() * (1 + torch.randperm(experts, generator=generator))
    return draws.topk(top_k).indices.int()


class DispatchCombine(Case):
    """`rows` tokens a rank, routed at random to experts that do nothing."""

    rows: int
    hidden: int
    routed_bytes: int
    weighed = True

    def __init__(self, operation: str, options: Options, team: Team, rows: int) -> None:
        super().__init__(operation, options, team)
        world = self.world_size
        self.rows, self.hidden = rows, options.hidden
        self.experts = round_up(options.experts or (256 if team.on_gpu else 4), world)
        self.own_experts = self.experts // world
        self.top_k = min(options.top_k, self.experts)
        self.ids = choose_experts((world, rows), self.experts, self.top_k, options.routing)
        self.traits += ["skewed routing"] * (options.routing == "skewed")
        self.layout = options.layout or "padded"
        self.traits += ["packed layout"] * (self.layout == "packed")
        self.note = f"{operation}: top {self.top_k} of {self.experts} experts."

        tokens, choices = Spec((rows, self.hidden), self.dtype), (rows, self.top_k)
        self.size, self.count = tokens.nbytes, rows * self.hidden
        self.inputs = {
            "x": tokens,
            "ids": Spec(choices, torch.int32),
            "weights": Spec(choices, torch.float32),
        }
        self.outputs = {"out": tokens}
        self.routed_bytes = 2 * self.top_k * self.size
        # [source, target]: tokens that go one way, and so come back the other.
        crossing = F.one_hot(self.ids.long() // self.own_experts, world).amax(2).sum(1)
        crossing.fill_diagonal_(0)
        self.link_bytes = int((crossing + crossing.T).sum(1).max()) * self.size // rows

    @property
    def memory_bytes(self) -> int:
        """The grouped tokens count too, as dispatch's output and as combine's input."""
        return super().memory_bytes + self.routed_bytes

    def own_inputs(self) -> Slot:
        """The weights are eighths and the tokens digits, so even their partial sums are exact."""
        x = self.digits(self.count)[self.rank].view(self.rows, self.hidden)
        ids = self.ids[self.rank].to(self.device)
        return {"x": x, "ids": ids, "weights": (1 + ids % 2) / 8}

    def trial(self) -> Trial:
        inputs = self.own_inputs()
        exact = inputs["x"] * inputs["weights"].sum(1, keepdim=True)
        return Trial(inputs, lambda out: count_wrong(out.float(), exact, None, self.dtype))

    def ours(self, slot: Slot, ctx: symfuse.Context, algorithm: str | None) -> Call:
        inputs = slot["x"], slot["ids"], slot["weights"]
        sizes: dict[str, Any] = {"num_experts": self.experts, "max_tokens": self.rows}

        def call() -> torch.Tensor:
            sent = symfuse.dispatch(*inputs, ctx, **sizes, layout=self.layout)
            return symfuse.combine(sent.tokens, sent.handle, ctx, out=slot["out"])

        return call


class Layer(DispatchCombine):
    """Gated SiLU experts. Expert `e` is one MLP with its output rotated by `e` places.

    So a rank can check its tokens without the other ranks' weights.
    """

    def __init__(self, operation: str, options: Options, team: Team, rows: int) -> None:
        super().__init__(operation, options, team, rows)
        self.inner = options.intermediate or (2048 if team.on_gpu else 64)
        self.shared_experts = options.shared_experts
        self.note = (
            f"{operation}: top {self.top_k} of {self.experts} experts and {self.shared_experts} "
            f"shared, of {self.inner} channels."
        )

    @property
    def memory_bytes(self) -> int:
        """Tokens in and out, and the weights of a rank's share of the experts that are chosen."""
        experts = len(self.ids.unique()) / self.world_size + self.shared_experts
        return 2 * self.size + int(experts * 3 * self.inner * self.hidden * self.dtype.itemsize)

    def stacks(self) -> tuple[Weights, Weights]:
        """This rank's routed experts, and the shared ones."""
        first, sizes = self.rank * self.own_experts, (self.hidden, self.inner)
        routed = _stack(range(first, first + self.own_experts), *sizes, self.dtype, self.device)
        return routed, _stack(range(self.shared_experts), *sizes, self.dtype, self.device)

    def trial(self) -> Trial:
        x = self.noise(self.world_size, self.rows, self.hidden)[self.rank]
        inputs, (w1, w2) = self.own_inputs() | {"x": x}, self.stacks()[1]
        gate, value = (x.float() @ w1[0].float().T).chunk(2, dim=1)
        y = (F.silu(gate) * value) @ w2[0].float().T
        exact: Any = sum(y.roll(expert, 1) for expert in range(self.shared_experts))
        columns = torch.arange(self.hidden, device=self.device)
        for ids, weights in zip(inputs["ids"].T, inputs["weights"].T, strict=True):
            exact += weights[:, None] * y.gather(1, (columns - ids[:, None]) % self.hidden)
        return Trial(inputs, lambda out: count_far(out, exact))

    def ours(self, slot: Slot, ctx: symfuse.Context, algorithm: str | None) -> Call:
        routed, shared = (symfuse.Experts(*stack) for stack in self.stacks())
        arguments = slot["x"], slot["ids"], slot["weights"], routed, ctx
        return functools.partial(symfuse.moe, *arguments, max_tokens=self.rows, shared=shared)


@functools.lru_cache(maxsize=2)
def _stack(
    experts: range, hidden: int, inner: int, dtype: torch.dtype, device: torch.device
) -> Weights:
    """One copy serves all slots and contenders: at real sizes it is many times the L2."""
    generator = torch.Generator().manual_seed(1)
    w1, w2 = (
        (torch.randn(shape, generator=generator) * shape[1] ** -0.5).to(device, dtype)
        for shape in ((2 * inner, hidden), (hidden, inner))
    )
    return w1.repeat(len(experts), 1, 1), torch.stack([w2.roll(expert, 0) for expert in experts])
