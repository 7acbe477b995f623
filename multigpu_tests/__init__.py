"""Tests that run on several ranks: on the CPU, on one shared GPU or on several GPUs.

A test that takes `ctx` or `new_context` is a plain function that runs on every rank:

    @pytest.mark.ranks(2, 8)  # without it: 1, 2, 3, 4 and 8
    @pytest.mark.parametrize("rows", [1, 7])
    def test_sum(ctx, rows):
        xs = per_rank(ctx, (rows, 64))  # every rank's input, the same list on all ranks
        result = symfuse.all_reduce(mine(ctx, xs), ctx)
        assert_same_bits(result, reference.reduce(xs))

`ctx` is shared between tests, and is synchronised after each. A test that needs other options, or
that breaks its context, calls `new_context(heap_size=..., timeout=...)`, which takes `Context`'s
arguments; what it makes is closed afterwards. The default process group is Gloo over exactly the
test's ranks, so `dist.barrier()` and `dist.new_group()` work. Parameters and other fixtures are
pickled. `torch.empty` and its kin return junk, so an element that nothing wrote cannot pass.

Marks: `ranks(*sizes)`, also on a `pytest.param`; `gpu`; `kills_rank(rank)`.
Options: `--ranks 2,8`, `--device cpu`, `--programs 8`. 16 ranks run only under `--ranks 16`.

The rank processes are reused, and are replaced after a crash or a hang. Runs share no port or
path, so several can go side by side. If they share a GPU under MPS, keep the sum of their
ranks x `--programs` within its SM count, or one run's waiting programs can starve another's.
"""
