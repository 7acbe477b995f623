"""The quantisation formats. A new one is an entry in `_FORMATS`."""

import math
from dataclasses import KW_ONLY, dataclass, replace
from functools import cache
from typing import ClassVar, Literal, NamedTuple

import torch

from symfuse.runtime.arch import Arch, DeviceLike, arch_of, resolve_device
from symfuse.runtime.calls.key import Composite
from symfuse.runtime.constant import Constant
from symfuse.runtime.errors import UnsupportedDeviceError


@dataclass(frozen=True, eq=False, repr=False)
class Element(Constant):
    """A quantised value's type: a small float, or an integer if it has no mantissa."""

    name: str
    dtype: torch.dtype
    largest: float
    bits: int = 8
    mantissa: int = 0
    bias: int = 0
    nan: int = 0
    """The code of NaN, if there is one."""

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        """Elements compare by identity, so a copy or a pickle names the constant below."""
        return self.name.upper()


E4M3FN = Element("e4m3fn", torch.float8_e4m3fn, 448.0, mantissa=3, bias=7, nan=0x7F)
E4M3FNUZ = Element("e4m3fnuz", torch.float8_e4m3fnuz, 240.0, mantissa=3, bias=8, nan=0x80)
E2M1 = Element("e2m1", torch.uint8, 6.0, bits=4, mantissa=1, bias=1)
INT8 = Element("int8", torch.int8, 127.0)
INT4 = Element("int4", torch.uint8, 7.0, bits=4, bias=8)
"""For weights only. A code stands for itself less the bias."""
_E4M3 = {element.dtype: element for element in (E4M3FN, E4M3FNUZ)}
BYTE_ELEMENTS = {**_E4M3, INT8.dtype: INT8}

Scaling = Literal["static", "fp32", "e8m0", "ue8m0", "e4m3"]
"""How scales are found and stored. "ue8m0" packs four "e8m0" into an int32."""


@dataclass(frozen=True)
class Format:
    """All that a kernel needs to know of a format, at compile time."""

    element: Element
    scaling: Scaling
    group: int = 0
    """Elements that share a scale. Zero is the whole row."""
    layout: str = "row_major"
    e4m3: ClassVar[Element] = E4M3FN
    """The type of "e4m3" scales."""

    @property
    def is_static(self) -> bool:
        """Whether its one scale is given, so that a result has no plane of scales."""
        return self.scaling == "static"

    @property
    def least_scale(self) -> float:
        """It keeps a row of zeros finite."""
        if self.scaling == "e8m0":
            return 0.0  # Its exponent has a floor of its own.
        return 2.0**-96 if self.element is INT8 else 1 / (self.element.largest * 512)

    @property
    def scale_dtype(self) -> torch.dtype:
        small = {"e8m0": torch.float8_e8m0fnu, "ue8m0": torch.int32, "e4m3": torch.float8_e4m3fn}
        return small.get(self.scaling, torch.float32)

    @property
    def elements_per_scale(self) -> int:
        """Per stored scale, that is. Zero is the whole row."""
        return self.group * (4 if self.scaling == "ue8m0" else 1)


class _Entry(NamedTuple):
    format: Format
    layouts: tuple[str, ...] = ()
    """Of the scales, beside "row_major"."""
    own_e4m3: bool = False
    """Whether its element is the device's own e4m3, or the one that `Quant.dtype` names."""
    takes_scale: bool = False
    takes_ue8m0: bool = False
    groups: tuple[int, ...] = ()
    """The sizes that `Quant.group` may have."""


SWIZZLES = {"swizzled": 128, "swizzled_8x4": 8}
"""Layouts of tiles of four columns, with a tile's rows."""

_FORMATS = {
    "fp8_per_token": _Entry(Format(E4M3FN, "fp32"), own_e4m3=True),
    "fp8_per_group": _Entry(
        Format(E4M3FN, "fp32", 128),
        ("column_major",),
        own_e4m3=True,
        takes_ue8m0=True,
        groups=(16, 32, 64, 128, 256),
    ),
    "fp8_static": _Entry(Format(E4M3FN, "static"), own_e4m3=True, takes_scale=True),
    "int8_per_token": _Entry(Format(INT8, "fp32")),
    "mxfp8": _Entry(Format(E4M3FN, "e8m0", 32), (*SWIZZLES,)),
    "mxfp4": _Entry(Format(E2M1, "e8m0", 32), (*SWIZZLES,)),
    "nvfp4": _Entry(Format(E2M1, "e4m3", 16), (*SWIZZLES,), takes_scale=True),
}
_STATIC = tuple(name for name, entry in _FORMATS.items() if entry.format.is_static)


@dataclass(frozen=True, eq=False)
class Quant(Composite):
    """A quantisation format with options. Where no option is needed, its name will do.

    Args:
        name: One of the formats that `quantize` lists.
        scale: The step of `fp8_static`, which needs one, or the global scale of `nvfp4`, by default
            1. It is a float from `2**-96` to `2**96`, or a one-element fp32 tensor in that range,
            which is read on the device. For `fp8_static` such a tensor is itself returned as the
            scales, which saves a launch.
        layout: How the scales lie in memory.

            - `"row_major"` serves every format.
            - `"column_major"`, for `fp8_per_group`, has the same shape with stride 1 between rows.
            - `"swizzled"`, for `mxfp8`, `mxfp4` and `nvfp4`, is cuBLAS's order of 128 x 4 tiles.
              The scales are `[rows rounded up to 128, groups rounded up to 4]`, padded with zeros.
            - `"swizzled_8x4"` rounds the rows up to 8 instead. These are FlashInfer's row-major 8 x
              4 tiles, which its GEMMs take for small batches.
        ue8m0: For `fp8_per_group`, round the steps up to powers of two. Their biased exponents are
            packed four to an int32, the first in the low byte. In `"column_major"`, the columns are
            the number of rows apart, rounded up to 4.
        dtype: For `fp8_*`, `torch.float8_e4m3fn` or `torch.float8_e4m3fnuz` in the place of the
            device's own e4m3.
        group: For `fp8_per_group`, 16, 32, 64 or 256 elements to a scale in the place of 128. The
            experts, `dispatch` and the GEMMs take only 128.

    Raises:
        ValueError: The name is unknown, or the format does not have one of the options.
    """

    name: str
    scale: float | torch.Tensor | None = None
    _: KW_ONLY
    layout: str = "row_major"
    ue8m0: bool = False
    dtype: torch.dtype | None = None
    group: int | None = None

    def __post_init__(self) -> None:
        if self.name not in _FORMATS:
            raise ValueError(f"unknown quant {self.name!r}: use one of {', '.join(_FORMATS)}")
        entry = _FORMATS[self.name]
        layouts = ("row_major", *entry.layouts)
        if self.layout not in layouts:
            raise ValueError(
                f"{self.name} has the scale layout {' or '.join(layouts)}, not {self.layout!r}"
            )
        if self.ue8m0 and not entry.takes_ue8m0:
            raise ValueError(f"ue8m0 is an option of fp8_per_group, not of {self.name}")
        if self.dtype is not None and not (entry.own_e4m3 and self.dtype in _E4M3):
            raise ValueError(
                f"dtype names an fp8_* format's e4m3 ({' or '.join(map(str, _E4M3))}), "
                f"got {self.dtype} for {self.name}"
            )
        if self.group is not None and not (type(self.group) is int and self.group in entry.groups):
            raise ValueError(
                f"group is an option of fp8_per_group, and a power of two from 16 to 256: "
                f"got {self.group!r} for {self.name}"
            )
        self._check_scale()

    def _check_scale(self) -> None:
        scale = self.scale
        if scale is None:
            if self.name in _STATIC:
                raise ValueError(f"{self.name} needs its scale: Quant({self.name!r}, scale=...)")
        elif not _FORMATS[self.name].takes_scale:
            raise ValueError(f"{self.name} finds its own scales, and takes no scale")
        elif isinstance(scale, torch.Tensor):
            if scale.dtype != torch.float32 or scale.numel() != 1:
                raise ValueError(
                    f"scale must hold one float32, got {scale.dtype} of shape {list(scale.shape)}"
                )
        elif not isinstance(scale, int | float):
            raise TypeError(f"scale must be a float or a tensor, got {type(scale).__name__}")
        elif not math.ldexp(1, -96) <= scale <= math.ldexp(1, 96):
            raise ValueError(f"scale must be positive and within 2**-96 to 2**96, got {scale}")


QuantLike = Quant | str


def as_quant(quant: QuantLike) -> Quant:
    if not isinstance(quant, Quant | str):
        raise TypeError(f"quant must be a format's name or a Quant, got {type(quant).__name__}")
    return quant if isinstance(quant, Quant) else Quant(quant)


def scale_aside(quant: QuantLike) -> Quant:
    """For callers that do not need fp8_static's scale, and so accept its bare name."""
    return Quant(quant, 1.0) if isinstance(quant, str) and quant in _STATIC else as_quant(quant)


def static_scale(quant: QuantLike) -> float | torch.Tensor | None:
    """The scale of a format that finds none of its own."""
    return quant.scale if isinstance(quant, Quant) and quant.name in _STATIC else None


def format_of(quant: Quant, arch: Arch) -> Format:
    return _resolve(quant.name, quant.layout, quant.ue8m0, quant.dtype, quant.group, arch)


@cache
def _resolve(
    name: str, layout: str, ue8m0: bool, dtype: torch.dtype | None, group: int | None, arch: Arch
) -> Format:
    usual = _FORMATS[name].format
    fmt = replace(usual, layout=layout, group=group or usual.group)
    if _FORMATS[name].own_e4m3:
        if (dtype := dtype or arch.fp8) is None:
            raise UnsupportedDeviceError(
                f"{arch.name} has no fp8 of its own for {name}. To round in software, name one: "
                f"Quant({name!r}, dtype=torch.float8_e4m3fn)"
            )
        fmt = replace(fmt, element=_E4M3[dtype])
    return replace(fmt, scaling="ue8m0") if ue8m0 else fmt


def is_supported(device: DeviceLike = None, quant: QuantLike | None = None) -> bool:
    """Return whether symfuse runs on a device. It needs no context, and meets no peer.

    Args:
        device: By default the current GPU, or the CPU if there is none.
        quant: A format that the device must support too.
    """
    try:
        arch = arch_of(resolve_device(device))
        if quant is not None:
            format_of(scale_aside(quant), arch)
    except UnsupportedDeviceError:
        return False
    return True
