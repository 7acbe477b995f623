"""Bad arguments are refused before anything is launched, with a message that names the cause."""

import pytest
import torch

import symfuse
from multigpu_tests.calls import OPERATIONS, Call, run_and_check
from multigpu_tests.helpers import spread
from symfuse import (
    all_gather,
    all_gather_quant,
    all_reduce,
    all_reduce_rmsnorm,
    all_to_all,
    broadcast,
    reduce_scatter,
    reduce_scatter_rmsnorm,
)

INT8 = "int8_per_token"


def refusals(ctx):
    """For two ranks: (what the message must mention, the operation, its tensors, its options)."""

    def ones(*shape, dtype=torch.bfloat16):
        return torch.ones(shape, dtype=dtype, device=ctx.device)

    x, weight, flat = ones(4, 8), ones(8), ones(40)
    yield "x", all_reduce, [[1.0, 2.0]], {}
    yield "meta", all_reduce, [x.to("meta")], {}
    yield "prod", all_reduce, [x], {"op": "prod"}
    yield "bool", all_reduce, [x.bool()], {}
    yield "out", all_reduce, [x], {"out": ones(4, 9)}
    yield "out", all_reduce, [x], {"out": x.float()}
    yield "out", all_reduce, [x], {"out": x.to("meta")}
    yield "ring", all_reduce, [x], {"algorithm": "ring"}
    yield "direct", all_reduce, [x], {"algorithm": "direct"}
    yield "packets", all_reduce, [x], {"quant": INT8, "algorithm": "packets"}
    yield "max", all_reduce, [x], {"quant": INT8, "op": "max"}
    yield "int32", all_reduce, [x.int()], {"quant": INT8}
    yield "quant", all_reduce, [x], {"quant": "mxfp4"}
    yield "dim", reduce_scatter, [x], {"dim": 2}
    yield "dim", reduce_scatter, [ones()], {}
    yield "sizes", reduce_scatter, [x], {"sizes": [1, 2]}
    yield "sizes", reduce_scatter, [x], {"sizes": [4]}
    yield "sizes", reduce_scatter, [x], {"sizes": [5, -1]}
    yield "sizes", reduce_scatter, [x], {"sizes": [1.5, 2.5]}
    yield "direct", reduce_scatter, [x], {"algorithm": "direct"}
    yield "dim", all_gather, [x], {"dim": -3}
    yield "sizes", all_gather, [x], {"sizes": [3, 3]}
    yield "out", all_gather, [x], {"out": ones(4, 8)}
    yield "direct", all_gather, [x], {"algorithm": "direct"}
    yield "sizes|divi|equal", all_to_all, [ones(3, 8)], {}
    yield "recv_sizes", all_to_all, [x], {"send_sizes": [1, 3]}
    yield "send_sizes", all_to_all, [x], {"send_sizes": [1, 1], "recv_sizes": [1, 1]}
    yield "src", broadcast, [x], {"src": 2}
    yield "src", broadcast, [x], {"src": -1}
    yield "shape", all_gather_quant, [flat], {"quant": INT8}
    yield "out", all_gather_quant, [x], {"quant": INT8, "out": ones(8, 8, dtype=torch.int8)}
    yield "packets", all_gather_quant, [x], {"quant": INT8, "algorithm": "packets"}
    yield "residual", reduce_scatter_rmsnorm, [x, weight], {"residual": x}
    yield "packets", reduce_scatter_rmsnorm, [ones(999, 8), weight], {"algorithm": "packets"}
    yield "residual", all_reduce_rmsnorm, [x, weight], {"residual": x[:2]}
    yield "residual_out", all_reduce_rmsnorm, [x, weight], {"residual_out": x.float()}
    for norm in (reduce_scatter_rmsnorm, all_reduce_rmsnorm):
        yield "weight", norm, [x, ones(9)], {}
        yield "weight", norm, [x, weight.int()], {}
        yield "float64", norm, [x.double(), weight], {}
        yield "32768", norm, [ones(1, 32769), ones(32769)], {}
        yield "eps", norm, [x, weight], {"eps": -1.0}
        yield "fp7", norm, [x, weight], {"quant": "fp7"}
        yield "fp4", norm, [ones(4, 7), ones(7)], {"quant": "nvfp4"}
        yield "out", norm, [x, weight], {"out": flat}


@pytest.mark.ranks(2)
def test_a_call_that_all_ranks_refuse_leaves_the_context_usable(new_context):
    ctx = new_context()
    problems = []
    for cause, operation, tensors, options in refusals(ctx):
        try:
            with pytest.raises((ValueError, TypeError), match=cause):
                operation(*tensors, ctx, **options)
        except (AssertionError, pytest.fail.Exception) as problem:
            problems.append(f"{operation.__name__}({', '.join(options)}), {cause}: {problem}")
    assert not problems, "\n".join(problems)
    assert ctx.stats() == {}
    run_and_check(ctx, "all_reduce")


@pytest.mark.parametrize("name", spread(OPERATIONS, over=(2, 2, 3)))
def test_a_call_that_one_rank_refuses_never_pairs_with_its_next(new_context, name):
    ctx = new_context()
    call = Call(ctx, name)
    if ctx.rank == 1:
        good, call.x = call.x, call.x.to("meta")
        with pytest.raises((ValueError, TypeError)):
            call()
        call.x = good
    with pytest.raises(symfuse.MismatchError):
        call()
        ctx.synchronize()


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "options",
    [{"heap_size": "lots"}, {"heap_size": 16}, {"timeout": 0}, {"programs": 0}],
    ids=str,
)
def test_bad_context_options(new_context, options):
    with pytest.raises((ValueError, TypeError), match=r"size|timeout|programs"):
        new_context(**options)
    run_and_check(new_context(), "all_reduce")


@pytest.mark.ranks(1)
def test_an_unsupported_device(new_context):
    assert not symfuse.is_supported("meta")
    with pytest.raises(symfuse.UnsupportedDeviceError, match="meta"):
        new_context(device="meta")
