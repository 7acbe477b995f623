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
    """The weights of `E` expert MLPs, each from `D` channels to `I` and back.

    ```text
    h = act(x @ w1[:I].T) * (x @ w1[I:].T)  # gated; without a gate, act(x @ w1.T)
    y = h @ w2.T
    ```

    Each size is from 1 to 32768. The object refers to your tensors, so calls see any update of
    them. A tensor that is not contiguous or not 16-byte aligned is copied in every call, which is
    slow and gets a warning.

    The dtype of a weight `[E, N, K]` and the shape of its scale give its format. Scales multiply,
    and divisions in shapes round up. Plain weights, in bf16, fp16 or fp32, have no scales, and need
    tokens of the same dtype.

    | Format | Values | Scales | Its input becomes |
    |---|---|---|---|
    | `fp8_per_tensor` | e4m3 | fp32 `[E]` | `fp8_per_token` |
    | `fp8_per_channel` | e4m3 | fp32 `[E, N, 1]` | `fp8_per_token` |
    | `fp8_per_block` | e4m3 | fp32 `[E, N / 128, K / 128]` | `fp8_per_group` |
    | `int8_per_tensor` | int8 | fp32 `[E]` | `int8_per_token` |
    | `int8_per_channel` | int8 | fp32 `[E, N, 1]` | `int8_per_token` |
    | `mxfp4` | e2m1 | e8m0 or uint8 `[E, N, K / 32]` | unchanged |
    | nvfp4 | e2m1 | e4m3fn `[E, N, K / 16]`, and a global scale | unchanged |
    | INT4 | `code - 8` | bf16, fp16 or fp32 `[E, N, K / G]` | unchanged |

    - e4m3 must be the device's own, or a call raises `UnsupportedDeviceError`: gfx942 takes
      e4m3fnuz, and sm_80 takes none.
    - `fp8_per_block`'s scales are DeepSeek's `weight_scale_inv`. Where `I` is no multiple of 128,
      scales that cover the gate and up apart differ from those that cover the joined `w1`. Either
      is taken, by its number of rows. If the two numbers are equal, the scales are read as joined,
      with a warning: use `from_parts` for the other kind.
    - 4-bit values are packed in uint8 `[E, N, K / 2]`, with the first element in the lowest bits,
      and their scales are row-major. INT4 may also be int32 `[E, N, K / 8]`, and its group `G` is
      32, 64 or 128. The kernels decode all of these to the dtype of the tokens.

    The GEMMs sum in fp32, or exactly in int32. `h` is rounded to the result's dtype before it is
    smoothed and quantised. A call always gives the same bits, but tiles follow the number of rows,
    so another batch size may change a row's last bits. Hopper's fp8 units keep fewer bits of a
    running sum than fp32. `fp8_per_block` moves that sum to fp32 every 128 elements, and the other
    fp8 formats once for each expert, like cuBLAS's fast accumulation.

    Args:
        w1: `[E, 2I, D]` with the gate first, or `[E, I, D]` without a gate.
        w2: `[E, D, I]`, in the dtype of `w1`.
        w1_scale: The scales of a quantised `w1`.
        w2_scale: The scales of a quantised `w2`.
        activation: `"silu"`, `"gelu"` (with erf), `"gelu_tanh"`, `"relu2"`, or an `Activation`.
        w1_smooth: `[E, 1, D]`, factors on `x`. They apply in fp32, before it is quantised.
        w2_smooth: `[E, 1, I]`, the same for `h`.
        w1_bias: `[E, N]`, which is added to the first GEMM's result in fp32.
        w2_bias: `[E, D]`, the same for the second GEMM.
        w1_global_scale: For nvfp4, fp32 `[E]`, or `[E, 2]` if the gate and up have one each. **It
            divides**, as compressed-tensors' `weight_global_scale` does. For ModelOpt's
            `weight_scale_2`, pass the reciprocal.
        w2_global_scale: fp32 `[E]`, the same for `w2`.

    Attributes:
        count (int): `E`.
        hidden (int): `D`.
        intermediate (int): `I`.
        gated (bool): Whether `w1` has a gate.
        activation (str | Activation): Its name, or an `Activation` if it has options.
        dtype (torch.dtype): The weights' dtype.
        device (torch.device): The weights' device.

    Raises:
        ValueError: The shapes do not fit each other, or the scales fit no format.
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
        """Make gated experts from a checkpoint that stores the gate, up and down apart.

        Each tensor argument is a stack with the expert first, or a list with a tensor for each
        expert. Each projection has its own `_scale`, `_global_scale` and `_bias`, which mean what
        they do in the constructor. The parts are copied in the dtype that they came in, so a rank
        never holds a dequantised copy, and later changes of them do not reach the result.

        Args:
            gate: `[I, D]` for each expert. If the gate and up are interleaved, as in gpt-oss, pass
                `w[:, 0::2]` here and `w[:, 1::2]` as `up`.
            up: `[I, D]` for each expert.
            down: `[D, I]` for each expert.
            activation: As for the constructor.
            device: Where the copies go. By default they stay where the parts are.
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
