"""Host side: the tensors of a result in some format, whether given or allocated."""

import math
from collections.abc import Sequence
from itertools import combinations

import torch

from symfuse.comms.arguments import Output, check_tensor, heap_offset, overlap
from symfuse.fused.quant.formats import Format, QuantLike, as_quant, format_of
from symfuse.fused.rows import Matrix, Rows, planes_of
from symfuse.runtime.arch import Arch
from symfuse.runtime.call import Call
from symfuse.runtime.sizes import round_up
from symfuse.runtime.tape import off_tape, on_tape

OutLike = torch.Tensor | tuple[torch.Tensor, torch.Tensor | None] | None


def resolve_quant(
    quant: QuantLike, device: torch.device, arch: Arch
) -> tuple[Format, torch.Tensor | float]:
    """A format for kernels, and the scale that its user gave."""
    options = as_quant(quant)
    if isinstance(options.scale, torch.Tensor):
        check_tensor("quant's scale", options.scale, device)
        return format_of(options, arch), options.scale
    return format_of(options, arch), float(options.scale or 1)


def describe(fmt: Format | None, given: torch.Tensor | float) -> object:
    """What ranks must agree on. A scale on the device is out of the host's sight."""
    return fmt, "in a tensor" if isinstance(given, torch.Tensor) else given


def scales_geometry(
    leading: Sequence[int], scales: Rows, fmt: Format
) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
    """The shape of the scales of rows with these leading dimensions, and any special strides."""
    count = math.prod(leading)
    if fmt.layout == "swizzled":
        return (round_up(count, 128), round_up(scales.width, 4)), None
    if fmt.layout == "row_major":
        return (*leading, scales.width), None
    row_strides = (math.prod(leading[i + 1 :]) for i in range(len(leading)))
    column_stride = round_up(count, 4) if fmt.scaling == "ue8m0" else count
    return (*leading, scales.width), (*row_strides, column_stride)


def as_matrix(tensor: torch.Tensor, rows: Rows) -> Matrix:
    return Matrix(tensor, tensor.stride(-1), rows)


class Planes:
    """The values of a result, their scales if it has any, and perhaps its unquantised rows."""

    def __init__(
        self,
        out: OutLike,
        leading: Sequence[int],
        x: torch.Tensor,
        rows: Rows,
        fmt: Format | None,
        given: torch.Tensor | float,
        *,
        reads: Sequence[torch.Tensor | None] = (),
        keep_unquantised: bool = False,
    ) -> None:
        self._fmt, self._given = fmt, given
        out_values, self._out_scales = _unpack(out, fmt)
        shapes = planes_of(rows, fmt)
        dtype, device = fmt.element.dtype if fmt else x.dtype, x.device
        name, shape = "out[0]" if fmt else "out", (*leading, shapes[0].width)
        self._outputs = [Output(name, out_values, shape, dtype, device, reads=reads)]
        if fmt and fmt.scaling == "static" and self._out_scales is not None:
            check_tensor("out[1]", self._out_scales, device, dtypes=[torch.float32], shape=[1])
        elif fmt and fmt.scaling != "static":
            shape, strides = scales_geometry(leading, shapes[1], fmt)
            self._outputs.append(
                Output(
                    "out[1]",
                    self._out_scales,
                    shape,
                    fmt.scale_dtype,
                    device,
                    reads=reads,
                    strides=strides,
                )
            )
        self._padded = (
            len(shapes) == 2
            and self._outputs[1].buffer.numel() > math.prod(leading) * shapes[1].width
        )
        self._keeps = keep_unquantised and fmt is not None
        if self._keeps:
            self._outputs.append(Output("normed", None, (*leading, rows.width), x.dtype, device))
            shapes = (*shapes, rows)
        self.buffers = [output.buffer for output in self._outputs]
        self.row_bytes = sum(plane.padded_bytes for plane in shapes)
        """What a row takes in a mailbox."""
        self._shapes = shapes
        check_disjoint(*self.buffers)

    def heap_offsets(self, call: Call) -> tuple[int | None, ...] | None:
        """Where the planes lie, if all of them are on the heap."""
        offsets = tuple(heap_offset(call, buffer) for buffer in self.buffers)
        return None if None in offsets else offsets

    def matrices(self) -> tuple[Matrix, ...]:
        """For the launch, which nothing may refuse any more."""
        if self._padded:
            off_tape()
            self.buffers[1].view(torch.uint8).zero_()  # GEMMs read the padding of swizzled scales.
        return tuple(map(as_matrix, self.buffers, self._shapes))

    def deliver(self) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor]:
        """Values, scales, and the last plane."""
        tensors = [output.deliver() for output in self._outputs]
        if self._fmt is None:
            scales = None
        elif self._fmt.scaling != "static":
            scales = tensors[1]
        else:
            scales = self._static_scale(tensors[0].device)
        return tensors[0], scales, tensors[-1]

    def deliver_quantised(self) -> tuple[torch.Tensor, torch.Tensor]:
        values, scales, _ = self.deliver()
        assert scales is not None
        return values, scales

    def _static_scale(self, device: torch.device) -> torch.Tensor:
        if isinstance(self._given, torch.Tensor):
            scale = self._given.view(1)
        else:
            off_tape()
            scale = torch.full((1,), self._given, dtype=torch.float32, device=device)
        if self._out_scales is None:
            return scale
        if self._out_scales.data_ptr() != scale.data_ptr():
            on_tape(torch.Tensor.copy_, self._out_scales, scale)
        return self._out_scales


def _unpack(out: OutLike, fmt: Format | None) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    if out is None:
        return None, None
    if fmt is None and isinstance(out, torch.Tensor):
        return out, None
    if fmt is not None and isinstance(out, tuple | list) and len(out) == 2:
        return out[0], out[1]
    wanted = "(values, scales) with quant" if fmt else "one tensor without quant"
    raise TypeError(f"out must be {wanted}, got {type(out).__name__}")


def check_disjoint(*outputs: torch.Tensor) -> None:
    if any(overlap(a, b) for a, b in combinations(outputs, 2)):
        raise ValueError("two outputs share memory")
