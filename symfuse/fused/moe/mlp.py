"""The experts' two GEMMs on one rank, for shared and routed experts alike.

The first ends in the activation. The second sums over the experts that share their rows, and
adds into its output. Where that gives too few tiles, a third kernel finishes the sum.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from symfuse.fused.gemm import (
    FULL_GRID,
    Blocks,
    Lines,
    Operand,
    add_gemm,
    choose_blocks,
    lines_from,
    matrix_of,
    store_tile,
    zero_tile,
)
from symfuse.fused.moe.activation import activate, activate_gated, as_activation
from symfuse.fused.moe.experts import Experts
from symfuse.fused.moe.groups import Groups, Work, begin_work, launch_groups, place_of
from symfuse.fused.moe.inputs import as_operand, input_of
from symfuse.fused.moe.layers import Linear
from symfuse.fused.rows import FLOATS
from symfuse.runtime.calls import Buffer, Group, Planner, check_tensor
from symfuse.runtime.device.floats import widen
from symfuse.runtime.errors import UnsupportedDeviceError
from symfuse.runtime.sizes import ceil_div, next_power_of_2

_ROUTED_ROWS = 64  # An expert's count is not known here, and is mostly far below its capacity.
_CUBLAS_ROWS = 32  # Beyond these, cuBLAS is faster at one plain expert's second GEMM.
_SUM_COLUMNS = tl.constexpr(2048)


@triton.jit
def _add_linear(
    total: tl.tensor,
    x: Operand,
    rows: Lines,
    linear: Linear,
    columns: Lines,
    expert: tl.tensor,
    BLOCKS: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    a, b = matrix_of(x, expert), matrix_of(linear.weights, expert)
    channels = expert * linear.weights.stride + columns.at
    if linear.global_scale is None:
        total = add_gemm(total, a, rows, b, columns, BLOCKS, ARCH)
    else:
        at = linear.global_scale + channels // linear.rows_per_global_scale
        factors = tl.div_rn(1.0, tl.load(at, columns.live, 1.0))
        total += add_gemm(zero_tile(BLOCKS), a, rows, b, columns, BLOCKS, ARCH) * factors[None, :]
    if linear.bias is not None:
        total += widen(tl.load(linear.bias + channels, columns.live, 0))[None, :]
    return total


@triton.jit
def _up_kernel(
    work: Work,
    x: Operand,
    w1: Linear,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    CHANNELS: tl.constexpr = BLOCKS.columns // 2 if GATED else BLOCKS.columns
    ROWS: tl.constexpr = BLOCKS.rows
    for index in tl.range(
        tl.program_id(0), begin_work(work), tl.num_programs(0), disable_licm=True
    ):
        place = place_of(work, index)
        rows = lines_from(place.row, place.count, ROWS)
        channels = lines_from(place.column_tile * CHANNELS, WIDTH, CHANNELS)
        columns = channels
        if GATED:  # A channel's gate and value are neighbours, and so end up in one thread.
            column = tl.arange(0, 2 * CHANNELS)
            channel = place.column_tile * CHANNELS + column // 2
            columns = Lines(channel + column % 2 * WIDTH, channel < WIDTH)
        tile = _add_linear(
            zero_tile(BLOCKS), x, rows, w1, columns, place.group, BLOCKS, work.grid.arch
        )
        if GATED:
            gate, value = tl.split(tl.reshape(tile, (ROWS, CHANNELS, 2)))
            hidden = activate_gated(gate, value, ACTIVATION)
        else:
            hidden = activate(tile, ACTIVATION)
        matrix = out + place.group * work.capacity * WIDTH
        store_tile(matrix, rows, channels, hidden, WIDTH, False, work.grid.arch)


@triton.jit
def down_tile(
    hidden: Operand,
    rows: Lines,
    w2: Linear,
    columns: Lines,
    first: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCKS: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """A tile of the second GEMM, summed over `EXPERTS` experts from `first` on."""
    total = zero_tile(BLOCKS)
    for i in tl.range(0, EXPERTS, disable_licm=True):
        total = _add_linear(total, hidden, rows, w2, columns, first + i, BLOCKS, ARCH)
    return total


@triton.jit
def _down_kernel(
    work: Work,
    hidden: Operand,
    w2: Linear,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    SUMMED: tl.constexpr,
    ADD: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    for index in tl.range(
        tl.program_id(0), begin_work(work), tl.num_programs(0), disable_licm=True
    ):
        place = place_of(work, index)
        rows = lines_from(place.row, place.count, BLOCKS.rows)
        columns = lines_from(place.column_tile * BLOCKS.columns, WIDTH, BLOCKS.columns)
        first = place.group * SUMMED
        tile = down_tile(hidden, rows, w2, columns, first, SUMMED, BLOCKS, work.grid.arch)
        matrix = out + place.group * work.capacity * WIDTH
        store_tile(matrix, rows, columns, tile, WIDTH, ADD, work.grid.arch)


@triton.jit
def _sum_kernel(
    work: Work,
    terms: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    TERMS: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    for index in range(tl.program_id(0), begin_work(work), tl.num_programs(0)):
        place = place_of(work, index)
        row = lines_from(place.row, place.count, 1)
        columns = lines_from(place.column_tile * _SUM_COLUMNS, WIDTH, _SUM_COLUMNS)
        at = terms + place.row.to(tl.int64) * WIDTH + columns.at
        total = tl.load(at, columns.live)
        for term in tl.static_range(1, TERMS):
            total += tl.load(at + term * work.capacity * WIDTH, columns.live)
        store_tile(out, row, columns, total[None, :], WIDTH, ADD, work.grid.arch)


def check_experts(name: str, experts: Experts, group: Group, dtype: torch.dtype) -> None:
    """That `experts` can run on the group's device, with activations of `dtype`."""
    if not isinstance(experts, Experts):
        raise TypeError(f"{name} must be a symfuse.Experts, got {type(experts).__name__}")
    for buffer in (*experts._up.tensors, *experts._down.tensors):
        check_tensor(name, buffer, group.device)
    if experts.dtype in FLOATS and experts.dtype != dtype:
        raise TypeError(f"{name} has {experts.dtype} weights, but the activations are {dtype}")
    arch = group.arch
    if experts.dtype.is_floating_point and experts.dtype not in (*FLOATS, arch.fp8):
        raise UnsupportedDeviceError(
            f"{arch.name} cannot multiply {experts.dtype}: its fp8 is {arch.fp8}"
        )


def _blocks(
    plan: Planner, groups: Groups, x: Operand, weights: Operand, summed: bool = False
) -> Blocks:
    rows = next_power_of_2(groups.capacity)
    if groups.counts is not None:
        rows = min(rows, _ROUTED_ROWS)
    return choose_blocks(
        *(rows, weights.stride, x.storage, weights.storage, x.data.itemsize, plan.arch),
        programs=ceil_div(FULL_GRID, groups.experts),
        summed=summed,
    )


def plan_up(
    plan: Planner,
    x: Buffer,
    scales: Buffer | None,
    experts: Experts,
    dtype: torch.dtype,
    counts: Buffer | None = None,
) -> Operand:
    """Each expert's activations `[E, rows, I]`, as the second GEMM takes them."""
    groups, w1 = Groups(experts.count, x.shape[-2], counts), experts._up.weights
    given = as_operand(plan.dense(x), None if scales is None else plan.dense(scales))
    rows = input_of(plan, experts._up, given, groups, dtype)
    hidden = plan.empty((experts.count, groups.capacity, experts.intermediate), dtype)
    blocks = _blocks(plan, groups, rows, w1)
    launch_groups(
        *(plan, _up_kernel, groups, blocks.rows, ceil_div(w1.stride, blocks.columns)),
        *(rows, experts._up.for_kernel(plan), hidden),
        threads=blocks.threads,
        WIDTH=experts.intermediate,
        GATED=experts.gated,
        ACTIVATION=as_activation(experts.activation),
        BLOCKS=blocks,
    )
    return input_of(plan, experts._down, as_operand(hidden), groups, dtype)


def _plan_down(
    plan: Planner, hidden: Operand, experts: Experts, groups: Groups, out: Buffer, add: bool
) -> None:
    w2, summed = experts._down.weights, experts.count // groups.experts
    blocks = _blocks(plan, groups, hidden, w2, summed > 1)
    launch_groups(
        *(plan, _down_kernel, groups, blocks.rows, ceil_div(w2.stride, blocks.columns)),
        *(hidden, experts._down.for_kernel(plan), out),
        threads=blocks.threads,
        WIDTH=experts.hidden,
        SUMMED=summed,
        ADD=add,
        BLOCKS=blocks,
    )


def _teams(experts: Experts, rows: int) -> int:
    """Into how many separate sums to divide the experts. More fill the GPU, but take memory."""
    most = 1 if rows > 1024 else 2 if rows > 32 and experts.dtype.itemsize == 1 else 4
    return max(n for n in range(1, most + 1) if experts.count % n == 0)


def _cublas_down(out: Tensor, hidden: Tensor, w2: Tensor, accumulate: bool) -> None:
    out.addmm_(hidden[0], w2[0].T, beta=int(accumulate))


def plan_shared(
    plan: Planner,
    x: Buffer,
    experts: Experts,
    out: Buffer,
    *,
    x_scales: Buffer | None = None,
    accumulate: bool,
) -> None:
    """Contiguous `out [m, D]` becomes, or gains, the sum of all experts on `x [m, D]`."""
    hidden = plan_up(plan, x, x_scales, experts, out.dtype)
    whole, teams = Groups(1, len(x), None), _teams(experts, len(x))
    if experts._by_cublas and len(x) > _CUBLAS_ROWS:
        plan.call(_cublas_down, out, hidden.data, experts._down.weights.data, accumulate)
    elif teams == 1:
        _plan_down(plan, hidden, experts, whole, out, accumulate)
    else:
        terms = plan.empty((teams, *out.shape), torch.float32)
        _plan_down(plan, hidden, experts, whole._replace(experts=teams), terms, False)
        launch_groups(
            *(
                plan,
                _sum_kernel,
                whole,
                1,
                ceil_div(experts.hidden, _SUM_COLUMNS.value),
                terms,
                out,
            ),
            WIDTH=experts.hidden,
            TERMS=teams,
            ADD=accumulate,
        )


def plan_routed(
    plan: Planner,
    tokens: Buffer,
    counts: Buffer,
    experts: Experts,
    *,
    token_scales: Buffer | None = None,
    dtype: torch.dtype,
) -> Buffer:
    """Expert `e` on `tokens[e, :counts[e]]`. No other row is read, or written in the result."""
    hidden = plan_up(plan, tokens, token_scales, experts, dtype, counts)
    out = plan.empty(tokens.shape, dtype)
    _plan_down(plan, hidden, experts, Groups(experts.count, tokens.shape[1], counts), out, False)
    return out
