"""The weights of a stack of expert MLPs."""

from typing import Any, NamedTuple

import torch

from symfuse.fused.gemm import BLOCK, Operand, Storage
from symfuse.fused.quant.formats import BYTE_ELEMENTS, E2M1, INT8, Format
from symfuse.fused.rows import FLOATS, MAX_HIDDEN
from symfuse.runtime.calls import check_tensor
from symfuse.runtime.calls.key import Composite, buffer_of
from symfuse.runtime.sizes import ceil_div

ACTIVATIONS = ("silu", "gelu", "gelu_tanh")

_MXFP4 = Format(E2M1, "e8m0", 32)


class Layer(NamedTuple):
    """One of the two GEMMs, as the kernels take it."""

    weights: Operand
    smooth: Any
    """A tensor, or in a request a buffer. None without smoothing."""

    @property
    def input_format(self) -> Format | None:
        """8-bit weights meet inputs of their own type, with scales along the same groups."""
        storage = self.weights.storage
        return storage.format if storage.element else None


class Experts(Composite):
    """`E` MLPs from `D` to `I` channels and back: `act(x @ w1.T) @ w2.T`.

    It refers to the tensors that it is given, and copies only those that are not contiguous.

    Args:
        w1: `[E, 2I, D]` with the gate first, or `[E, I, D]` without a gate.
        w2: `[E, D, I]`. Both are bf16, fp16, fp32, e4m3, int8, or MXFP4 packed in uint8.
        w1_scale, w2_scale: for weights `[E, N, K]`. e4m3 and int8 take fp32 `[E]` or `[E, N, 1]`,
            e4m3 also `[E, N / 128, K / 128]`. MXFP4 takes e8m0 `[E, N, K / 32]`.
        activation: "silu", "gelu" or "gelu_tanh".
        w1_smooth, w2_smooth: `[E, 1, D]` and `[E, 1, I]`. Each multiplies its GEMM's input
            before that is quantised.
    """

    def __init__(
        self,
        w1: torch.Tensor,
        w2: torch.Tensor,
        *,
        w1_scale: torch.Tensor | None = None,
        w2_scale: torch.Tensor | None = None,
        activation: str = "silu",
        w1_smooth: torch.Tensor | None = None,
        w2_smooth: torch.Tensor | None = None,
    ) -> None:
        check_tensor("w1", w1, None, dtypes=(*FLOATS, *BYTE_ELEMENTS, E2M1.dtype))
        check_tensor("w2", w2, w1.device, dtypes=(w1.dtype,))
        if activation not in ACTIVATIONS:
            raise ValueError(
                f"unknown activation {activation!r}: use one of {', '.join(ACTIVATIONS)}"
            )
        self.count, self.hidden, self.intermediate = _sizes(w1, w2)
        self.gated = w1.shape[1] != self.intermediate
        self.activation, self.device, self.dtype = activation, w1.device, w1.dtype
        self._up = _layer("w1", w1, self.hidden, w1_scale, w1_smooth)
        self._down = _layer("w2", w2, self.intermediate, w2_scale, w2_smooth)
        self._by_cublas = w2.is_cuda and self.count == 1 and w2.dtype in FLOATS[:2]
        if self._by_cublas:
            torch.cuda.current_blas_handle()  # It cannot be made while a graph is captured.

    def __repr__(self) -> str:
        return (
            f"Experts({self.count} x {self.hidden} -> {self.intermediate}, "
            f"{'gated ' * self.gated}{self.activation}, {self.dtype}, {self.device})"
        )


def own_experts_term(experts: Experts) -> str:
    """What ranks must agree on where each has its own experts, which may be wider or smoothed."""
    return f"{experts.count} {'gated ' * experts.gated}{experts.activation} {experts.dtype}"


def experts_term(experts: Experts | None) -> str | None:
    """What ranks must agree on where all have the same experts: all but the values."""
    if experts is None:
        return None
    layers = experts._up, experts._down
    details = [
        (*layer.weights.scales.shape, "smoothed" * (layer.smooth is not None)) for layer in layers
    ]
    sizes = f"{experts.count}x{experts.hidden}x{experts.intermediate}"
    kinds = "/".join("x".join(map(str, filter(None, layer))) for layer in details)
    return f"{sizes} {'gated ' * experts.gated}{experts.activation} {experts.dtype} ({kinds})"


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    if buffer_of("a weight", tensor).is_dense():
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(
        tensor.detach()
    )


def _sizes(w1: torch.Tensor, w2: torch.Tensor) -> tuple[int, int, int]:
    packed = 2 if w1.dtype == E2M1.dtype else 1
    got = f"got {list(w1.shape)} and {list(w2.shape)}" + ", at two fp4 a byte" * (packed - 1)
    if w1.dim() != 3 or w2.dim() != 3:
        raise ValueError(f"w1 and w2 must have 3 dimensions, the first for the expert: {got}")
    count, hidden, inner = w2.shape[0], w2.shape[1], w2.shape[2] * packed
    w1_shape = (w1.shape[0], w1.shape[1], w1.shape[2] * packed)
    if w1_shape not in ((count, 2 * inner, hidden), (count, inner, hidden)):
        raise ValueError(f"w1 must be [E, 2I, D] or [E, I, D], and w2 [E, D, I]: {got}")
    if not w2.numel() or max(hidden, inner) > MAX_HIDDEN:
        raise ValueError(f"there must be an expert, with D and I from 1 to {MAX_HIDDEN}: {got}")
    return count, hidden, inner


def _layer(
    name: str,
    weight: torch.Tensor,
    width: int,
    scale: torch.Tensor | None,
    smooth: torch.Tensor | None,
) -> Layer:
    count, rows, _ = weight.shape
    if smooth is not None:
        shape = (count, 1, width)
        check_tensor(f"{name}_smooth", smooth, weight.device, dtypes=FLOATS, shape=shape)
        smooth = _dense(smooth)
    weight = _dense(weight)
    if weight.dtype in FLOATS:
        if scale is not None:
            raise ValueError(f"{name} is {weight.dtype}, which takes no {name}_scale")
        return Layer(Operand(weight, weight, rows, Storage(width)), smooth)
    if scale is None:
        raise ValueError(f"{name} is {weight.dtype}, which needs {name}_scale")

    dtypes = (torch.float8_e8m0fnu, torch.uint8) if weight.dtype == E2M1.dtype else (torch.float32,)
    check_tensor(f"{name}_scale", scale, weight.device, dtypes=dtypes)
    storages = _storages(weight.dtype, count, rows, width)
    if scale.shape not in storages:
        raise ValueError(
            f"{name}_scale has shape {list(scale.shape)}, but for this {weight.dtype} {name} "
            f"must be {' or '.join(str(list(shape)) for shape in storages)}"
        )
    return Layer(Operand(weight, _dense(scale), rows, storages[scale.shape]), smooth)


def _storages(
    dtype: torch.dtype, count: int, rows: int, width: int
) -> dict[tuple[int, ...], Storage]:
    """What each shape of scales means."""
    if dtype == E2M1.dtype:
        return {(count, rows, ceil_div(width, _MXFP4.group)): Storage(width, _MXFP4)}
    element = BYTE_ELEMENTS[dtype]
    storages: dict[tuple[int, ...], Storage] = {
        (count,): Storage(width, Format(element, "fp32"), rows),
        (count, rows, 1): Storage(width, Format(element, "fp32")),
    }
    if element is not INT8:
        blocks = (count, ceil_div(rows, BLOCK), ceil_div(width, BLOCK))
        storages[blocks] = Storage(width, Format(element, "fp32", BLOCK), BLOCK)
    return storages
