"""What lies between an expert's two GEMMs."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import triton
import triton.language as tl

from symfuse.runtime.constant import Constant

NAMES = ("silu", "gelu", "gelu_tanh", "relu2")
OPTIONS = ("limit", "alpha", "beta", "gate_cap", "up_cap", "limit_after")


@dataclass(frozen=True, repr=False)
class Activation(Constant):
    """An expert's activation with options: `act(min(gate, limit)) * (clamp(up, ±limit) + beta)`.

    Options need gated experts. Any object with the attributes `limit`, `alpha` and `beta` will do
    in the place of an `Activation`.

    | Model | Options |
    |---|---|
    | DeepSeek-V4, GLM-5 | `limit=L` |
    | gpt-oss, MiniMax-M3 | `limit=7, alpha=1.702, beta=1` |
    | Step-3.7 | `limit=L, limit_after=True` |
    | Those that use SiTU | `gate_cap=b, up_cap=c` |

    Args:
        name: The function `act`: `"silu"`, `"gelu"` (with erf), `"gelu_tanh"` or `"relu2"`.
        limit: A bound on the gate from above, and on `up` from both sides.
        alpha: For `"silu"`, which is then `gate * sigmoid(alpha * gate)`.
        beta: It is added to `up`, after the limit.
        limit_after: Let the limit bound `act(gate)` rather than `gate`.
        gate_cap: A soft cap. With it, `"silu"` is `cap * tanh(gate / cap) * sigmoid(gate)`.
        up_cap: A soft cap, which turns `up` into `cap * tanh(up / cap)`.
    """

    name: str = "silu"
    _: KW_ONLY
    limit: float | None = None
    alpha: float = 1.0
    beta: float = 0.0
    limit_after: bool = False
    gate_cap: float | None = None
    up_cap: float | None = None

    def __post_init__(self) -> None:
        if self.name not in NAMES:
            raise ValueError(f"unknown activation {self.name!r}: use one of {', '.join(NAMES)}")
        for option in OPTIONS[:-1]:
            if (value := getattr(self, option)) is None and option not in ("alpha", "beta"):
                continue
            if not isinstance(value, int | float):
                raise TypeError(f"an activation's {option} must be a number, got {value!r}")
            if not (math.isfinite(value) and (value > 0 or option == "beta")):
                needed = "finite" + " and positive" * (option != "beta")
                raise ValueError(f"an activation's {option} must be {needed}, got {value}")
            object.__setattr__(self, option, float(value))
        object.__setattr__(self, "limit_after", bool(self.limit_after))
        if self.alpha != 1 and self.name != "silu":
            raise ValueError(f"alpha is for silu, not {self.name}")

    def __repr__(self) -> str:
        changed = (it for it in OPTIONS if getattr(self, it) != getattr(Activation, it))
        options = "".join(f", {option}={getattr(self, option)}" for option in changed)
        return f"Activation({self.name!r}{options})"

    def __str__(self) -> str:
        return self.name if self.is_plain else repr(self)

    @property
    def is_plain(self) -> bool:
        return all(getattr(self, it) == getattr(Activation, it) for it in OPTIONS)


def as_activation(given: Any) -> Activation:
    if isinstance(given, Activation):
        return given
    if all(hasattr(given, option) for option in ("limit", "alpha", "beta")):
        return Activation(limit=given.limit, alpha=given.alpha, beta=given.beta)
    return Activation(given)


@triton.jit
def _at_most(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    return tl.where(x > LIMIT, LIMIT, x)  # Unlike a minimum, it keeps NaN.


@triton.jit
def _soft_cap(x: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    if CAP is not None:
        t = x * (1 / CAP)
        # The first form cancels near zero, where the series is as good as fp32.
        series = x * (1 + t * t * (t * t * (2 / 15) - 1 / 3))
        x = tl.where(tl.abs(t) < 1 / 16, series, CAP * (2 * tl.sigmoid(2 * t) - 1))
    return x


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION.limit is not None and not ACTIVATION.limit_after:
        x = _at_most(x, ACTIVATION.limit)
    if ACTIVATION.name == "silu":
        share = tl.sigmoid(x if ACTIVATION.alpha == 1 else ACTIVATION.alpha * x)
    elif ACTIVATION.name == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACTIVATION.name == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2 u).
        share = tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        share = tl.where(x < 0, 0.0, x)
    x = _soft_cap(x, ACTIVATION.gate_cap) * share
    if ACTIVATION.limit is not None and ACTIVATION.limit_after:
        x = _at_most(x, ACTIVATION.limit)
    return x


@triton.jit
def activate_gated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    gate = activate(gate, ACTIVATION)
    if ACTIVATION.limit is not None:
        up = _at_most(tl.where(up < -ACTIVATION.limit, -ACTIVATION.limit, up), ACTIVATION.limit)
    up = _soft_cap(up, ACTIVATION.up_cap)
    if ACTIVATION.beta != 0:
        up += ACTIVATION.beta
    return gate * up
