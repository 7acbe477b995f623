"""The weights of a stack of expert MLPs."""

from typing import Any, Self

import torch
from torch import Tensor

from symfuse.fused.moe.activation import Activation, as_activation
from symfuse.fused.moe.layers import Layer as Layer  # Earlier pickles look for it here.
from symfuse.fused.moe.layers import Tensors, make_layer, warn_of_copies
from symfuse.fused.moe.parts import Part, join
from symfuse.fused.quant.formats import BYTE_ELEMENTS, E2M1
from symfuse.fused.rows import FLOATS, MAX_HIDDEN
from symfuse.runtime.arch import DeviceLike, resolve_device
from symfuse.runtime.calls import check_tensor
from symfuse.runtime.calls.key import Composite

_WORDS = torch.int32  # Eight 4-bit values each, as INT4 checkpoints have them.


class Experts(Composite):
    """`E` MLPs from `D` to `I` channels and back: `act(x @ w1.T + w1_bias) @ w2.T + w2_bias`.

    It refers to the tensors that it is given, so calls see any update of them.

    Args:
        w1: `[E, 2I, D]` with the gate first, or `[E, I, D]` without a gate.
        w2: `[E, D, I]`. Both are bf16, fp16, fp32, e4m3, int8, or 4 bits packed in uint8 or int32.
        w1_scale, w2_scale: for weights `[E, N, K]`. e4m3 and int8 take fp32 `[E]` or `[E, N, 1]`,
            e4m3 also `[E, N / 128, K / 128]`. 4 bits take `[E, N, K / group]`, whose type gives
            the format: e8m0 for mxfp4, e4m3 for nvfp4, and a plain float for INT4.
        activation: "silu", "gelu", "gelu_tanh", "relu2", or an `Activation`.
        w1_smooth, w2_smooth: `[E, 1, D]` and `[E, 1, I]`. Each multiplies its GEMM's input
            before that is quantised.
        w1_bias, w2_bias: `[E, N]`.
        w1_global_scale, w2_global_scale: nvfp4's, which divide. fp32 `[E]`, or for a gate and up
            with one each, `[E, 2]`.
    """

    def __init__(
        self,
        w1: Tensor,
        w2: Tensor,
        *,
        w1_scale: Tensor | None = None,
        w2_scale: Tensor | None = None,
        activation: str | Activation = "silu",
        w1_smooth: Tensor | None = None,
        w2_smooth: Tensor | None = None,
        w1_bias: Tensor | None = None,
        w2_bias: Tensor | None = None,
        w1_global_scale: Tensor | None = None,
        w2_global_scale: Tensor | None = None,
    ) -> None:
        up = Tensors(w1, w1_scale, w1_smooth, w1_bias, w1_global_scale)
        down = Tensors(w2, w2_scale, w2_smooth, w2_bias, w2_global_scale)
        self._set_up(up, down, activation, apart=None)
        warn_of_copies("w1", self._up)
        warn_of_copies("w2", self._down)

    @classmethod
    def from_parts(
        cls,
        gate: Part,
        up: Part,
        down: Part,
        *,
        gate_scale: Part | None = None,
        up_scale: Part | None = None,
        down_scale: Part | None = None,
        gate_global_scale: Part | None = None,
        up_global_scale: Part | None = None,
        down_global_scale: Part | None = None,
        gate_bias: Part | None = None,
        up_bias: Part | None = None,
        down_bias: Part | None = None,
        activation: str | Activation = "silu",
        device: DeviceLike = None,
    ) -> Self:
        """Gated experts from a checkpoint's three projections, each with scales of its own.

        Each argument is a stack with the expert first, or a list with a tensor for each expert.
        They are copied as they are, never dequantised, to `device` or else to where they lie.
        """
        to = None if device is None else resolve_device(device)
        w1: Any = join(to, gate=gate, up=up)
        w2: Any = join(to, down=down)
        check_tensor("gate", w1, None)
        check_tensor("down", w2, None)
        w1_scale = _scales_for(w1, join(to, gate_scale=gate_scale, up_scale=up_scale), 2)
        w2_scale = _scales_for(w2, join(to, down_scale=down_scale), 1)
        w1_global = join(to, gate_global_scale=gate_global_scale, up_global_scale=up_global_scale)
        w2_global = join(to, down_global_scale=down_global_scale)
        first = Tensors(
            w1, w1_scale, None, join(to, gate_bias=gate_bias, up_bias=up_bias), w1_global
        )
        w2_global = None if w2_global is None else w2_global.squeeze(1)
        second = Tensors(w2, w2_scale, None, join(to, down_bias=down_bias), w2_global)
        experts = cls._of(first, second, activation, apart=True)
        if not experts.gated:
            raise ValueError(f"gate and up must be [I, D], and down [D, I]: I is {w2.shape[2]}")
        return experts

    @classmethod
    def _of(cls, up: Tensors, down: Tensors, activation: Any, apart: bool) -> Self:
        experts = cls.__new__(cls)
        experts._set_up(up, down, activation, apart)
        return experts

    def _set_up(self, up: Tensors, down: Tensors, activation: Any, apart: bool | None) -> None:
        check_tensor("w1", up.values, None, dtypes=(*FLOATS, *BYTE_ELEMENTS, E2M1.dtype, _WORDS))
        check_tensor("w2", down.values, up.values.device, dtypes=(up.values.dtype,))
        if up.values.dtype == _WORDS:
            up, down = (it._replace(values=_as_bytes(it.values)) for it in (up, down))
        w1, w2, function = up.values, down.values, as_activation(activation)
        self.count, self.hidden, self.intermediate = _sizes(w1, w2)
        self.gated = w1.shape[1] != self.intermediate
        if not (self.gated or function.is_plain):
            raise ValueError(f"{function} needs a gate, so w1 must be [E, 2I, D]")
        self.activation: str | Activation = function.name if function.is_plain else function
        self.device, self.dtype = w1.device, w1.dtype
        self._up = make_layer("w1", up, self.hidden, self.gated * self.intermediate, apart)
        self._down = make_layer("w2", down, self.intermediate, 0, False)
        is_plain = w2.dtype in FLOATS[:2] and down.bias is None
        self._by_cublas = w2.is_cuda and self.count == 1 and is_plain
        if self._by_cublas:
            torch.cuda.current_blas_handle()  # It cannot be made while a graph is captured.

    def __repr__(self) -> str:
        return (
            f"Experts({self.count} x {self.hidden} -> {self.intermediate}, "
            f"{'gated ' * self.gated}{self.activation}, {self.dtype}, {self.device})"
        )


def own_experts_term(experts: Experts) -> str:
    """What ranks must agree on where each has its own experts, which may be wider or smoothed."""
    biases = " with biases" * any(layer.bias is not None for layer in (experts._up, experts._down))
    return f"{experts.count} {'gated ' * experts.gated}{experts.activation} {experts.dtype}{biases}"


def experts_term(experts: Experts | None) -> str | None:
    """What ranks must agree on where all have the same experts: all but the values."""
    if experts is None:
        return None
    kinds = "/".join(map(_layer_term, (experts._up, experts._down)))
    sizes = f"{experts.count}x{experts.hidden}x{experts.intermediate}"
    return f"{sizes} {'gated ' * experts.gated}{experts.activation} {experts.dtype} ({kinds})"


def _layer_term(layer: Layer) -> str:
    storage = layer.weights.storage
    details = (
        *layer.weights.scales.shape,
        storage.format and storage.packed > 1 and storage.format.element,
        "apart" * bool(storage.split),
        "smoothed" * (layer.smooth is not None),
        "biased" * (layer.bias is not None),
    )
    return "x".join(map(str, filter(None, details)))


def _as_bytes(words: Tensor) -> Tensor:
    if words.dim() and words.stride(-1) == 1:
        return words.view(torch.uint8)
    raise ValueError(f"packed int32 weights need contiguous rows, got the strides {words.stride()}")


def _scales_for(values: Tensor, scales: Tensor | None, parts: int) -> Tensor | None:
    """Those of 8-bit weights in fp32, and one for each part of an expert as one for each row."""
    if scales is None or values.dtype not in BYTE_ELEMENTS or values.dim() != 3:
        return scales
    if scales.dtype in (*FLOATS, torch.float8_e8m0fnu):
        scales = scales.float()
    if scales.dim() == 2 and scales.shape[1] in (parts, values.shape[1]):
        return scales.repeat_interleave(values.shape[1] // scales.shape[1], 1).unsqueeze(2)
    return scales


def _sizes(w1: Tensor, w2: Tensor) -> tuple[int, int, int]:
    packed = 2 if w1.dtype == E2M1.dtype else 1
    got = f"got {list(w1.shape)} and {list(w2.shape)}" + ", at two values a byte" * (packed - 1)
    if w1.dim() != 3 or w2.dim() != 3:
        raise ValueError(f"w1 and w2 must have 3 dimensions, the first for the expert: {got}")
    count, hidden, inner = w2.shape[0], w2.shape[1], w2.shape[2] * packed
    w1_shape = (w1.shape[0], w1.shape[1], w1.shape[2] * packed)
    if w1_shape not in ((count, 2 * inner, hidden), (count, inner, hidden)):
        raise ValueError(f"w1 must be [E, 2I, D] or [E, I, D], and w2 [E, D, I]: {got}")
    if not w2.numel() or max(hidden, inner) > MAX_HIDDEN:
        raise ValueError(f"there must be an expert, with D and I from 1 to {MAX_HIDDEN}: {got}")
    return count, hidden, inner
