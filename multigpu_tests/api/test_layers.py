"""The parallel linear layers in a training program: checkpoints and autocast."""

import contextlib
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

import symfuse
from symfuse import ColumnParallelLinear, RowParallelLinear
from symfuse.api.state_dict import sharded_state_dict
from tests.tensors import assert_same_bits

pytestmark = pytest.mark.tooling


def whole_layers(seed, width=4):
    """On three ranks, the last has none of four features."""
    torch.manual_seed(seed)
    layers = nn.Linear(6, width), nn.Linear(width, 6), nn.LayerNorm(6)
    nn.init.normal_(layers[2].weight)
    return nn.Sequential(*layers)


def divided(whole, ctx):
    up, down, norm = whole
    column = checkpoint_wrapper(ColumnParallelLinear.from_linear(up, ctx))  # It renames keys.
    return nn.Sequential(column, RowParallelLinear.from_linear(down, ctx), norm.to(ctx.device))


def assert_same_state(model, expected):
    state, wanted = model.state_dict(), expected.state_dict()
    assert list(state) == list(wanted)
    for name, value in state.items():
        assert type(value) is torch.Tensor
        assert_same_bits(value, wanted[name].cpu())


@contextlib.contextmanager
def context_of(ranks, new_context):
    """None on the other ranks."""
    group = dist.new_group(ranks)
    if dist.get_rank() not in ranks:
        yield None
        return
    with new_context(group) as ctx:
        yield ctx
    dist.destroy_process_group(group)


@pytest.mark.ranks(3)
@pytest.mark.filterwarnings("ignore:.*single process")
def test_a_checkpoint_loads_at_any_world_size(ctx, new_context, tmp_path):
    dcp.save(sharded_state_dict(divided(whole_layers(0), ctx)), checkpoint_id=tmp_path)

    def check(ctx):
        model = divided(whole_layers(1), ctx)
        state = sharded_state_dict(model)
        dcp.load(state, checkpoint_id=tmp_path, process_group=ctx.group)
        assert_same_state(model, divided(whole_layers(0), ctx))  # It loads in place.
        (other := divided(whole_layers(2), ctx)).load_state_dict(state)
        assert_same_state(other, model)

    check(ctx)
    with context_of([1, 2], new_context) as smaller:
        if smaller:
            check(smaller)
    dcp.load((whole := whole_layers(1)).state_dict(), checkpoint_id=tmp_path, no_dist=True)
    assert_same_state(whole, whole_layers(0))


@pytest.mark.ranks(2)
def test_a_ranks_plain_shards_still_load(ctx):
    up, own = whole_layers(0)[0], slice(2 * ctx.rank, 2 * ctx.rank + 2)
    torch.save({"weight": up.weight.data[own], "bias": up.bias.data[own]}, file := io.BytesIO())
    layer = ColumnParallelLinear.from_linear(whole_layers(1)[0], ctx)
    layer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_same_state(layer, ColumnParallelLinear.from_linear(up, ctx))


def fp8_layer(kind, ctx, shape, scale):
    weight = torch.zeros(shape, device=ctx.device).to(ctx._executor.group.arch.fp8)
    return kind(weight, ctx, weight_scale=scale.to(ctx.device))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("kind", "weight", "scales", "dim"),
    [
        (ColumnParallelLinear, (3, 8), (1,), None),
        (ColumnParallelLinear, (3, 8), (6, 1), 0),
        (ColumnParallelLinear, (128, 200), (2, 2), 0),
        (RowParallelLinear, (3, 8), (3, 1), None),
        (RowParallelLinear, (3, 256), (1, 4), 1),
    ],
)
def test_scales_are_divided_with_their_weight(ctx, kind, weight, scales, dim):
    whole = torch.rand(scales)
    own = whole if dim is None else whole.chunk(2, dim)[ctx.rank].contiguous()
    scale = sharded_state_dict(fp8_layer(kind, ctx, weight, own))["weight_scale"]
    assert scale.shape == scales and torch.equal(scale.to_local().cpu(), own)
    assert scale.placements[0].is_replicate() if dim is None else scale.placements == (Shard(dim),)


@pytest.mark.ranks(2)
def test_what_a_dtensor_cannot_describe_is_refused(ctx):
    unequal = ColumnParallelLinear(torch.ones(1 + 2 * ctx.rank, 4, device=ctx.device), ctx)
    own_scale = fp8_layer(RowParallelLinear, ctx, (3, 8), torch.full((1,), 1.0 + ctx.rank))
    split_block = fp8_layer(ColumnParallelLinear, ctx, (192, 8), torch.ones(2, 1))
    for layer, problem in [
        (unequal, r"0.weight are \[\[1, 4\], \[3, 4\]\].*shard_range"),
        (own_scale, "0.weight_scale differs between ranks"),
        (split_block, "multiples of 128"),
    ]:
        with pytest.raises(ValueError, match=problem):
            sharded_state_dict(nn.Sequential(layer))

    mesh = DeviceMesh.from_group(ctx.group, ctx.device.type)
    layer = RowParallelLinear(torch.ones(4, 4, device=ctx.device), ctx)
    by_rows = DTensor.from_local(layer.weight.detach(), mesh, [Shard(0)])
    with pytest.raises(ValueError, match="divides dimension 1"):
        layer.load_state_dict({"weight": by_rows})
    with pytest.raises(TypeError, match="FSDP"):
        sharded_state_dict(fully_shard(layer, mesh=mesh))
    with pytest.raises(TypeError, match=r"nn\.Module"):
        sharded_state_dict(layer.state_dict())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_under_autocast_the_layers_compute_as_nn_linear_does(ctx, compiled):
    whole = whole_layers(0)[:2].to(ctx.device)
    x = torch.randint(-2, 3, (4, 6)).float().to(ctx.device).requires_grad_()
    for parameter in whole.parameters():  # Sums are exact, but only once bf16 has rounded these.
        parameter.data = torch.randint(1, 3, parameter.shape).to(ctx.device) * (1 + 2.0**-12)
    column = ColumnParallelLinear.from_linear(whole[0], ctx)
    model = nn.Sequential(column, row := RowParallelLinear.from_linear(whole[1], ctx))
    model = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    own = x.detach().chunk(2)[ctx.rank].requires_grad_()
    with torch.autocast(ctx.device.type, torch.bfloat16):
        y, expected = model(own), whole(x)
    y.sum().backward()
    expected.sum().backward()
    for ours, theirs in [
        (y, expected.chunk(2)[ctx.rank]),
        (own.grad, x.grad.chunk(2)[ctx.rank]),
        (column.weight.grad, whole[0].weight.grad.chunk(2)[ctx.rank]),
        (column.bias.grad, whole[0].bias.grad.chunk(2)[ctx.rank]),
        (row.weight.grad, whole[1].weight.grad.chunk(2, 1)[ctx.rank]),
        (row.bias.grad, whole[1].bias.grad),
    ]:
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert model(own).dtype == torch.float32


@pytest.mark.ranks(1)
def test_autocast_leaves_an_fp8_layer_alone(ctx):
    layer = fp8_layer(ColumnParallelLinear, ctx, (3, 16), torch.ones(1))
    x, scales = symfuse.quantize(torch.ones(2, 16, device=ctx.device), "fp8_per_token")
    with torch.autocast(ctx.device.type, torch.float16):
        assert layer(x, x_scales=scales).dtype == torch.bfloat16
