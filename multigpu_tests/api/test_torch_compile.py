"""The operations under torch.compile, and their custom ops."""

import dataclasses
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import symfuse
from multigpu_tests.backends import calls, each_compiler, symfuse_group
from multigpu_tests.helpers import mine, per_rank, place
from symfuse import Quant
from symfuse.api import run as front_door
from symfuse.api.operations import OPERATIONS
from symfuse.integrations import ops
from tests.tensors import assert_same_bits, random

pytestmark = pytest.mark.tooling

HIDDEN = 64


def traced():
    """Calls take the way that they take under Dynamo."""
    return mock.patch.object(front_door, "is_dynamo_compiling", lambda: True)


def collectives(ctx):
    others = [1] * (ctx.world_size - 1)

    def run(x):
        total, sizes = torch.zeros_like(x), [*others, x.shape[0] - len(others)]
        symfuse.all_reduce(x, ctx, op="max", out=total)
        shard = symfuse.reduce_scatter(x, ctx, sizes=sizes)
        symfuse.barrier(ctx)
        return [
            total,
            symfuse.reduce_scatter(x, ctx),
            symfuse.all_gather(shard, ctx, sizes=sizes),
            symfuse.all_to_all(x, ctx, dim=-1),
            symfuse.broadcast(x.clone(), ctx, src=len(others)),
        ]

    return run


def fusions(ctx):
    weight, scale = place(ctx, random((HIDDEN,))), place(ctx, torch.tensor([0.25]))
    grouped = Quant("fp8_per_group", layout="column_major", group=32)

    def run(x):
        residual, static = x.clone(), Quant("fp8_static", scale)
        whole = symfuse.all_reduce_rmsnorm(
            x, weight, ctx, residual=residual, residual_out=residual, quant=static, keep_normed=True
        )
        part = symfuse.reduce_scatter_rmsnorm(x, weight, ctx, eps=0.1, quant=grouped, gather=True)
        return [
            [getattr(whole, field.name) for field in dataclasses.fields(whole)],
            (residual, part.values, part.scales, part.residual),
            symfuse.all_gather_quant(x, ctx, quant="nvfp4"),
            symfuse.all_reduce(x, ctx, quant="int8_per_token"),
            symfuse.dequantize(*symfuse.quantize(x, "int8_per_token"), "int8_per_token"),
        ]

    return run


def experts(ctx):
    w1, w2 = (place(ctx, random((1, n, k))) for n, k in ((32, HIDDEN), (HIDDEN, 16)))
    activation = symfuse.Activation(limit=1.5, beta=1, limit_after=True)
    mlp = symfuse.Experts(w1, w2, w2_bias=w2[..., 0].clone(), activation=activation)

    def run(x):
        ids, weights = (x[:, :2] > 0).int() + ctx.world_size - 2, x[:, 2:4]
        sent = symfuse.dispatch(x, ids, weights, ctx, num_experts=ctx.world_size, max_tokens=16)
        sizes = {"num_experts": ctx.world_size, "max_tokens": 16}
        packed = symfuse.dispatch(x, ids, weights, ctx, layout="packed", **sizes)
        y, rows = symfuse.routed_experts(x, ids, weights, mlp, finalize=False)
        return [
            packed.expert_ids,
            symfuse.combine(packed.tokens, packed.handle, ctx),
            symfuse.routed_experts(x, ids, weights, mlp, shared_output=x),
            symfuse.moe_all_reduce_rmsnorm(y, rows, weights, w1[0, 0], ctx).values,
            sent.counts,
            symfuse.combine(sent.tokens, sent.handle, ctx, scale=0.5, residual=x),
            symfuse.moe(x, ids, weights, mlp, ctx, max_tokens=16, routed_scale=2.5),
            symfuse.shared_expert(x, mlp, ctx, out=x.clone()),
        ]

    return run


def gemms(ctx):
    weight = place(ctx, random((HIDDEN, HIDDEN)))
    values, scales = symfuse.quantize(weight, "fp8_per_token")

    def run(x):
        tokens, x_scales = symfuse.quantize(x, "fp8_per_token")
        fp8 = {"x_scales": x_scales, "weight_scale": scales, "return_gathered": True}
        normed = symfuse.matmul_reduce_scatter(x, weight, ctx, norm_weight=weight[0], quant="mxfp8")
        return [
            symfuse.all_gather_matmul(tokens, values, ctx, **fp8),
            symfuse.all_gather_matmul(x, weight, ctx, bias=weight[1]),
            symfuse.matmul_all_reduce(x, weight, ctx, bias=weight[1]),
            (normed.values, normed.scales, normed.residual),
            symfuse.quantize(x, "int8_per_token"),
        ]

    return run


FAMILIES = [collectives, fusions, experts, gemms]


def rows(ctx, count):
    return mine(ctx, per_rank(ctx, (count, HIDDEN)))


@each_compiler
@pytest.mark.parametrize(
    "family",  # In the quick run, opcheck covers the last two.
    [*FAMILIES[:2], *(pytest.param(slow, marks=pytest.mark.inductor) for slow in FAMILIES[2:])],
)
def test_one_graph_gives_the_eager_bits_at_any_row_count(ctx, family, compiler):
    torch.compiler.reset()
    run, backend = family(ctx), CompileCounterWithBackend(compiler)
    compiled = torch.compile(run, fullgraph=True, backend=backend)
    for count in (5, 8):
        x = rows(ctx, count)
        torch._dynamo.mark_dynamic(x, 0)
        for actual, expected in zip(tree_leaves(compiled(x)), tree_leaves(run(x)), strict=True):
            assert_same_bits(actual, expected)
            assert actual.stride() == expected.stride()
    assert backend.frame_count == 1


@each_compiler
def test_the_gemms_keep_their_gradients(ctx, compiler):
    up = symfuse.ColumnParallelLinear.from_linear(torch.nn.Linear(8, 12), ctx)
    down = symfuse.RowParallelLinear.from_linear(torch.nn.Linear(12, 8), ctx)
    sizes = [3, 2][: ctx.world_size]

    def loss(x):
        y, gathered = up(x, sizes=sizes, return_gathered=True)
        return down(y.tanh()).square().sum() + gathered.square().sum()

    x = random((sizes[ctx.rank], 8), torch.float32, ctx.rank).to(ctx.device).requires_grad_()
    leaves = x, *up.parameters(), *down.parameters()
    compiled = torch.compile(loss, fullgraph=True, backend=compiler)
    actual, expected = (torch.autograd.grad(run(x), leaves) for run in (compiled, loss))
    torch.testing.assert_close(actual, expected)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "symfuse":
            self.calls[op] = args
        return op(*args, **kwargs or {})


@each_compiler
def test_every_op_passes_opcheck(ctx, compiler):
    with traced(), Recorder() as recorder:
        for family in FAMILIES:
            family(ctx)(rows(ctx, 4))
    assert {op._opname for op in recorder.calls} == OPERATIONS.keys()
    for op, args in recorder.calls.items():
        quick = {"test_utils": ("test_schema", "test_faketensor")}
        torch.library.opcheck(op, args, **({} if compiler == "inductor" else quick))


@each_compiler
def test_calls_are_neither_dropped_merged_nor_reordered(ctx, compiler):
    def run(x):
        symfuse.all_reduce(x, ctx)
        large = symfuse.all_gather_quant(x, ctx, quant="int8_per_token")  # Cheaper to hold later.
        symfuse.barrier(ctx)
        first, second = symfuse.all_reduce(x, ctx), symfuse.all_reduce(x, ctx)
        return symfuse.reduce_scatter(second, ctx), first, large

    compiled, x = torch.compile(run, fullgraph=True, backend=compiler), rows(ctx, 2)
    compiled(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(x)
    seen = [event.name[9:] for event in profile.events() if event.name.startswith("symfuse::")]
    assert seen == [
        "all_reduce",
        "all_gather_quant",
        "barrier",
        *2 * ["all_reduce"],
        "reduce_scatter",
    ]


@pytest.mark.ranks(1)
def test_a_graph_break_leaves_the_host_code_alone(ctx):
    with symfuse_group(ctx) as group:

        def run(x):
            dist.all_reduce(x, group=group, async_op=True).wait()
            return x

        backend, x = CompileCounterWithBackend("eager"), torch.ones(3, device=ctx.device)
        assert torch.compile(run, backend=backend)(x).tolist() == [1] * 3
        assert backend.frame_count == 0, [graph.code for graph in backend.graphs]
        assert calls(group) == ({"all_reduce": 1}, {})


@pytest.mark.ranks(1)
def test_compiled_calls_refuse_what_eager_ones_do(ctx):
    def into(x, out):
        return symfuse.all_reduce(x, ctx, out=out)

    x = rows(ctx, 1)
    with pytest.raises(ValueError, match="shape"):
        torch.compile(into, backend="eager")(x, rows(ctx, 2))
    with pytest.raises(ValueError, match="op must be one of"):
        torch.compile(lambda: symfuse.all_reduce(x, ctx, op="xor"), backend="aot_eager")()
    with pytest.raises(symfuse.SymfuseError, match="no context has the name"):
        ops.context("gone")


@pytest.mark.parametrize(
    "quant",
    [
        "fp8_per_token",
        Quant("fp8_per_group", layout="column_major", ue8m0=True, dtype=torch.float8_e4m3fnuz),
        Quant("fp8_static", 0.5, dtype=torch.float8_e4m3fn),
        Quant("mxfp8", layout="swizzled"),
        Quant("nvfp4", 4.0),
        "mxfp4",
    ],
)
def test_a_format_keeps_its_options_as_an_ops_arguments(pytestconfig, quant):
    x = random((2, 3, 160)).to(pytestconfig.getoption("device"))
    if not symfuse.is_supported(x.device, quant):
        pytest.skip("this device lacks the format")
    with traced(), Recorder() as recorder:
        results = symfuse.quantize(x, quant)
    torch.library.opcheck(*recorder.calls.popitem(), test_utils="test_faketensor")
    for actual, expected in zip(results, symfuse.quantize(x, quant), strict=True):
        assert_same_bits(actual, expected)


def test_importing_symfuse_loads_no_compiler_and_no_server():
    heavy = {"torch._dynamo", "torch._inductor", "vllm", "sglang"}
    code = f"import sys, symfuse; print(sorted({heavy} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
