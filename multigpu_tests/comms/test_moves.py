"""all_gather, all_to_all and broadcast, which move bits and never look at them."""

import pytest
import torch

import symfuse
from multigpu_tests.calls import ALL, HIDDEN, own_rows
from multigpu_tests.helpers import guarded, mine, on, output, per_rank
from tests import reference
from tests.tensors import assert_same_bits, random, random_bits

DTYPES = [torch.bool, torch.uint8, torch.float8_e4m3fn, torch.float16, torch.float32]
DTYPES += [torch.int64, torch.complex64, torch.complex128]


def check_moves(ctx, xs, algorithm):
    heap = algorithm == "direct"
    for move, expected in [
        (symfuse.all_gather, torch.cat(xs)),
        (symfuse.all_to_all, reference.all_to_all(xs, ctx.rank)),
    ]:
        with guarded(ctx, expected, heap) as out:
            assert_same_bits(move(mine(ctx, xs), ctx, out=out, algorithm=algorithm), expected)
    assert_same_bits(symfuse.broadcast(mine(ctx, xs, heap), ctx, algorithm=algorithm), xs[0])


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("dtype", "algorithm"), [(dtype, ALL[i % 3]) for i, dtype in enumerate(DTYPES)], ids=str
)
def test_any_dtype(ctx, dtype, algorithm):
    check_moves(ctx, per_rank(ctx, (2, 37), dtype, make=random_bits), algorithm)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("algorithm", ALL)
def test_every_bfloat16_bit_pattern(ctx, algorithm):
    patterns = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
    check_moves(ctx, list(patterns.view(2, -1)), algorithm)


@pytest.mark.ranks(2)
def test_payloads_that_look_like_flags(new_context):
    ctx = new_context()  # its epochs are small numbers, as these are
    words = torch.arange(-1, 31, dtype=torch.int32).repeat_interleave(8)
    for shift, algorithm in enumerate(["streamed", "packets", "packets", "streamed", "packets"]):
        check_moves(ctx, [words.roll(8 * shift + rank) for rank in range(2)], algorithm)


@pytest.mark.parametrize(
    ("shape", "dim", "sizes"),
    [
        on(2, [None], 0, [3, 30]),
        on(2, [3, None, 16], 1, [2, 2]),
        on(3, [2, 3, None], -1, [5, 5, 5]),
        on(3, [2, None, 16], 1, [1, 0, 5]),
        on(4, [None, HIDDEN], 0, [0, 5, 0, 1]),
    ],
    ids=str,
)
def test_all_gather_along_any_dim(ctx, shape, dim, sizes):
    whole = random([sum(sizes) if size is None else size for size in shape])
    x = mine(ctx, whole.split(sizes, dim))
    sizes = sizes if len(set(sizes)) > 1 else None
    assert_same_bits(symfuse.all_gather(x, ctx, dim=dim, sizes=sizes), whole)
    # A heap tensor may have to be transposed, and so copied.
    for heap, algorithm in [(True, None if dim else "direct"), (False, "streamed")]:
        with guarded(ctx, whole, heap) as out:
            symfuse.all_gather(x, ctx, dim=dim, sizes=sizes, out=out, algorithm=algorithm)
            assert_same_bits(out, whole)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("algorithm", ALL)
def test_all_gather_from_its_own_shard(ctx, algorithm):
    xs = per_rank(ctx, (2, HIDDEN))
    out = output(ctx, torch.cat(xs), algorithm == "direct")
    x = own_rows(ctx, out).copy_(xs[ctx.rank])
    assert_same_bits(symfuse.all_gather(x, ctx, out=out, algorithm=algorithm), torch.cat(xs))


@pytest.mark.parametrize(
    ("sizes", "dim"),
    [
        on(1, [[3]], 0),
        on(2, [[0, 0], [0, 0]], 0),
        on(2, [[1, 200], [2, 0]], 0),  # only one pair needs several rounds
        on(3, [[1, 0, 4], [0, 0, 0], [100, 2, 3]], 0),
        on(3, [[1, 2, 0], [3, 1, 1], [0, 0, 2]], 1),
        on(4, [[0, 0, 0, 0], [2, 0, 1, 2], [0, 0, 0, 0], [0, 1, 0, 0]], 0),
        on(8, [[(source * target + source) % 3 for target in range(8)] for source in range(8)], 0),
    ],
)
def test_all_to_all_with_unequal_sizes(new_context, sizes, dim):
    ctx = new_context(heap_size="1MiB", programs=2)
    xs = [random((sum(row), HIDDEN), seed=rank).movedim(0, dim) for rank, row in enumerate(sizes)]
    send, receive = sizes[ctx.rank], [row[ctx.rank] for row in sizes]
    expected = reference.all_to_all(xs, ctx.rank, sizes, dim)
    for _ in range(2):  # the ranks ran unequal numbers of rounds, and must still be in step
        with guarded(ctx, expected) as out:
            x = mine(ctx, xs)
            symfuse.all_to_all(x, ctx, dim=dim, send_sizes=send, recv_sizes=receive, out=out)
            assert_same_bits(out, expected)


@pytest.mark.ranks(3)
def test_all_to_all_along_a_later_dim(ctx):
    xs = per_rank(ctx, (2, 6, 16))
    result = symfuse.all_to_all(mine(ctx, xs), ctx, dim=1)
    assert_same_bits(result, reference.all_to_all(xs, ctx.rank, dim=1))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("heap", [False, True])
def test_all_to_all_in_place(ctx, heap):
    xs = per_rank(ctx, (600, HIDDEN))
    x = mine(ctx, xs, heap)
    assert_same_bits(symfuse.all_to_all(x, ctx, out=x), reference.all_to_all(xs, ctx.rank))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("algorithm", ALL)
def test_broadcast_from_every_rank(ctx, algorithm):
    for src in range(ctx.world_size):
        xs = per_rank(ctx, (3, HIDDEN), seed=src)
        x = mine(ctx, xs, algorithm == "direct")
        assert symfuse.broadcast(x, ctx, src=src, algorithm=algorithm) is x
        assert_same_bits(x, xs[src])


@pytest.mark.parametrize(
    ("src", "count", "algorithm"),
    [
        on(3, 1, 300 * 1024, "direct"),
        on(3, 0, 300_001, "streamed", slow=True),
        on(4, 3, 2**19, "streamed"),
    ],
)
def test_a_large_broadcast(ctx, src, count, algorithm):
    xs = per_rank(ctx, (count,), torch.uint8)
    with guarded(ctx, xs[0], heap=algorithm == "direct") as x:
        symfuse.broadcast(x.copy_(xs[ctx.rank]), ctx, src=src, algorithm=algorithm)
        assert_same_bits(x, xs[src])
