"""A `Quant` as arguments of an op, and the shapes of quantised results."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from symfuse.fused.outputs import OutLike, scales_geometry
from symfuse.fused.quant.formats import Format, Quant, QuantLike, format_of
from symfuse.fused.rows import planes_of, rows_of
from symfuse.integrations.ops.library import deliver
from symfuse.runtime.arch import arch_of

_FLAGS: dict[str, dict[str, Any]] = {
    "ue8m0": {"ue8m0": True},
    "e4m3fn": {"dtype": torch.float8_e4m3fn},
    "e4m3fnuz": {"dtype": torch.float8_e4m3fnuz},
}


def encode(quant: QuantLike | None) -> tuple[str | None, Tensor | None, float | None]:
    """An op's `quant`, which is a name and then options, and its `scale` and `fixed_scale`."""
    if quant is None or isinstance(quant, str):
        return quant, None, None
    words = [quant.name, quant.layout]
    if quant.ue8m0:
        words.append("ue8m0")
    if quant.dtype is not None:
        words.append("e4m3fnuz" if quant.dtype == torch.float8_e4m3fnuz else "e4m3fn")
    if isinstance(quant.scale, Tensor):
        return " ".join(words), quant.scale.detach(), None
    return " ".join(words), None, quant.scale


def decode(quant: str | None, scale: Tensor | None, fixed_scale: float | None) -> Any:
    """The `quant` of the public function."""
    given = fixed_scale if scale is None else scale
    if quant is None or (given is None and " " not in quant):
        return quant
    name, *words = quant.split()
    options: dict[str, Any] = {}
    for word in words:
        options |= _FLAGS.get(word, {"layout": word})
    return Quant(name, given, **options)


def is_static(quant: str) -> bool:
    return quant.startswith("fp8_static")


def planes(values: Tensor, scales: Tensor | None, quant: str | None) -> list[Tensor]:
    """As an op returns them. A static scale is left out: it is an input."""
    return [values] if scales is None or quant is None or is_static(quant) else [values, scales]


def form_of(quant: str, device: torch.device) -> Format:
    needs_scale = 1.0 if is_static(quant) else None
    options = decode(quant, None, needs_scale)
    return format_of(Quant(options) if isinstance(options, str) else options, arch_of(device))


def fake_planes(x: Tensor, leading: Sequence[int], quant: str | None) -> list[Tensor]:
    if quant is None:
        return [x.new_empty((*leading, x.shape[-1]))]
    fmt = form_of(quant, x.device)
    values, *scales = planes_of(rows_of(int(x.shape[-1]), x.itemsize, fmt), fmt)
    fakes = [x.new_empty((*leading, values.width), dtype=fmt.element.dtype)]
    for plane in scales:
        shape, strides = scales_geometry(leading, plane, fmt)
        if strides is None:
            fakes.append(x.new_empty(shape, dtype=fmt.scale_dtype))
        else:
            fakes.append(x.new_empty_strided(shape, strides, dtype=fmt.scale_dtype))
    return fakes


def deliver_planes(results: list[Tensor], quant: QuantLike | None, out: OutLike) -> tuple[Any, Any]:
    """`(values, scales)` as the public functions give them, from the first of an op's results."""
    if out is not None and isinstance(out, Tensor) != (quant is None):
        raise TypeError("out must be (values, scales) with quant, and one tensor without")
    if quant is None:
        return deliver(results[0], out), None  # type: ignore[arg-type]
    if isinstance(quant, str) or quant.name != "fp8_static":
        scales = results[1]
    elif isinstance(quant.scale, Tensor):
        scales = quant.scale.view(1)
    else:
        scales = results[0].new_full((1,), quant.scale, dtype=torch.float32)  # type: ignore[arg-type]
    if out is None:
        return results[0], scales
    return deliver(results[0], out[0], "out[0]"), deliver(scales, out[1], "out[1]")
