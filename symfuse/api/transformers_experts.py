"""Reading the experts of a Transformers block: their weights, and their activation."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from symfuse.api.weights import quantize_experts
from symfuse.fused.moe.activation import Activation
from symfuse.fused.moe.experts import Experts
from symfuse.fused.rows import FLOATS
from symfuse.runtime.calls import check_tensor
from symfuse.runtime.torch_private import has_forward_hooks

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}


class Stack(NamedTuple):
    """Views of all experts' weights, each `[E, out, in]`, and of their biases."""

    gate: Tensor | None
    up: Tensor
    down: Tensor
    activation: Activation
    gate_bias: Tensor | None = None
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None

    def copy(self, own: slice, device: torch.device, quant: str | None) -> Experts:
        """A view would keep every rank's experts alive."""
        check_tensor("the block's weight", self.up, None, dtypes=FLOATS)
        keywords: dict[str, Any] = {"activation": self.activation}
        names = ("w1", "w2") if self.gate is None else ("gate", "up", "down")
        for name, part in zip(names, ("gate", "up", "down")[-len(names) :], strict=True):
            weight, bias = getattr(self, part)[own].detach(), getattr(self, f"{part}_bias")
            keywords[f"{name}_bias"] = None if bias is None else _copy(bias[own], device)
            if quant is not None:
                weight, keywords[f"{name}_scale"] = quantize_experts(weight.to(device), quant)
            keywords[name] = _copy(weight, device) if self.gate is None else weight
        if self.gate is None:
            return Experts(**keywords)
        return Experts.from_parts(**keywords, device=device)


def _copy(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.detach().to(device, copy=True, memory_format=torch.contiguous_format)


def is_stack(module: object) -> bool:
    """Whether it is a module of experts that `read_stack` knows."""
    own = type(module).__name__ in ("DbrxExperts", "Llama4TextExperts")
    return own or all(hasattr(module, mark) for mark in ("has_gate", "is_transposed", "down_proj"))


def read_stack(module: Any) -> Stack:
    if any(map(has_forward_hooks, module.modules())):
        raise TypeError(
            "the block's module of experts has a forward hook, which symfuse would drop: "
            "remove it, or put it on the block"
        )
    if type(module).__name__ == "DbrxExperts":
        mlp = module.mlp
        gate, up, down = (
            w.unflatten(0, (module.num_experts, -1)) for w in (mlp.w1, mlp.v1, mlp.w2)
        )
        return Stack(gate, up, down.mT, _activation(module, _gated(mlp.activation_fn)))
    if type(module).__name__ == "Llama4TextExperts":
        gate, up = module.gate_up_proj.mT.chunk(2, 1)
        return Stack(gate, up, module.down_proj.mT, _activation(module, _gated(module.act_fn)))

    first = "gate_up_proj" if module.has_gate else "up_proj"
    w1, w2 = (getattr(module, name) for name in (first, "down_proj"))
    if module.is_transposed:
        w1, w2 = w1.mT, w2.mT
    b1, b2 = (
        getattr(module, f"{n}_bias") if module.has_bias else None for n in (first, "down_proj")
    )
    if not module.has_gate:
        return Stack(None, w1, w2, _activation(module, _gated(module.act_fn)), None, b1, b2)
    # Its own function shows how gate and up lie, which `is_concatenated` does not always.
    for interleaved in (not module.is_concatenated, module.is_concatenated):
        if activation := _match(module, _on_joined(module._apply_gate, interleaved)):
            gate_bias, up_bias = (None, None) if b1 is None else _halves(b1, interleaved)
            return Stack(*_halves(w1, interleaved), w2, activation, gate_bias, up_bias, b2)
    raise _unknown_activation(module)


def read_mlp(mlp: Any) -> Stack | None:
    """A plain gated MLP as one expert. None if it is anything more."""
    layers = [getattr(mlp, f"{name}_proj") for name in ("gate", "up", "down")]
    is_linear = all(type(layer) is nn.Linear and layer.bias is None for layer in layers)
    if not is_linear or any(map(has_forward_hooks, mlp.modules())):
        return None
    gate, up, down = (layer.weight[None] for layer in layers)
    return Stack(gate, up, down, _activation(mlp, _gated(mlp.act_fn)))


Gated = Callable[[Tensor, Tensor], Tensor]


def _gated(function: Callable[[Tensor], Tensor]) -> Gated:
    return lambda gate, up: function(gate) * up


def _on_joined(function: Callable[[Tensor], Tensor], interleaved: bool) -> Gated:
    return lambda *pair: function(torch.stack(pair, -1 if interleaved else -2).flatten(-2))


def _halves(rows: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    gate, up = (rows[:, 0::2], rows[:, 1::2]) if interleaved else rows.chunk(2, 1)
    return gate, up


def _activation(module: nn.Module, function: Gated) -> Activation:
    if activation := _match(module, function):
        return activation
    raise _unknown_activation(module)


def _unknown_activation(module: nn.Module) -> ValueError:
    function = getattr(module, "act_fn", "its own")
    return ValueError(
        f"symfuse does not have the activation of {type(module).__name__}: {function}. "
        "Keep this block, or run its experts yourself between dispatch and combine"
    )


def _match(module: nn.Module, function: Gated) -> Activation | None:
    """Models name their options in many ways. So guess, and try each guess on their own code."""
    sizes = torch.logspace(-2, 3, 40, dtype=torch.float32, device="cpu")  # Far past any limit.
    axis = torch.cat([-sizes, sizes])
    gate, up = (grid.contiguous() for grid in torch.meshgrid(axis, axis, indexing="ij"))
    theirs = function(gate, up)
    for guess in _guesses(module):
        error = (_evaluate(guess, gate, up) - theirs).abs()
        if (error <= 1e-5 * (theirs.abs() + up.abs() + 1)).all():
            return guess
    return None


def _guesses(module: Any) -> Iterator[Activation]:
    def option(*names: str) -> Any:
        return next(filter(None, (getattr(module, name, None) for name in names)), None)

    limit, alpha = option("swiglu_limit", "limit"), option("swiglu_alpha", "alpha")
    caps = [getattr(option("act_fn"), f"{part}_softcap", None) for part in ("gate", "up")]
    gate_cap, up_cap = (cap and cap.softcap for cap in caps)
    limits = [(limit, False), (limit, True)] if limit and limit < math.inf else []
    for name, beta, (limit, after) in itertools.product(
        _FUNCTIONS, (0, 1), [(None, False), *limits]
    ):
        yield Activation(
            name,
            limit=limit,
            alpha=alpha if alpha and name == "silu" else 1,
            beta=beta,
            limit_after=after,
            gate_cap=gate_cap,
            up_cap=up_cap,
        )


def _evaluate(it: Activation, gate: Tensor, up: Tensor) -> Tensor:
    if it.limit:
        gate, up = (
            gate if it.limit_after else gate.clamp(max=it.limit),
            up.clamp(-it.limit, it.limit),
        )
    active = _FUNCTIONS[it.name](it.alpha * gate) / it.alpha
    if it.gate_cap:
        active *= it.gate_cap * (gate / it.gate_cap).tanh() / gate
    if it.up_cap:
        up = it.up_cap * (up / it.up_cap).tanh()
    return (active.clamp(max=it.limit) if it.limit and it.limit_after else active) * (up + it.beta)
