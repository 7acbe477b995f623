"""Calls of the fused GEMMs, with their right results."""

from unittest import mock

import pytest
import torch

import symfuse
from multigpu_tests.helpers import place
from symfuse.fused.matmul import all_reduce, gather, scatter
from tests import reference
from tests.gemms import linear, matrix, whole_numbers
from tests.tensors import assert_same_bits

ALGORITHMS = ("overlapped", "sequential", "staged")
"""The last is the sequential one, through the workspace as only large GEMMs go by themselves."""
DEPTH, WIDTH = 72, 40  # most tests share them, and so share their compiled kernels


def need_fp8(ctx):
    if ctx.device.type == "cuda" and not (9, 0) <= torch.cuda.get_device_capability() < (9, 4):
        pytest.skip("these operands are exact in Hopper's e4m3")


class Gemm:
    """`depth` or `width` may be a list, with each rank's. `scaling` is `x`'s and the weight's."""

    def __init__(
        self,
        ctx,
        algorithm,
        sizes,
        *,
        depth=DEPTH,
        width=WIDTH,
        middle=(),
        dtype=torch.bfloat16,
        scaling=(None, None),
        bias=False,
        seed=0,
    ):
        # Or else cuBLAS may round the parts of a sum.
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        self.ctx, self.sizes, self.dtype = ctx, list(sizes), dtype
        depths, widths = (n if type(n) is list else [n] * ctx.world_size for n in (depth, width))
        self.xs, self.weights = [], []
        for rank, (k, n) in enumerate(zip(depths, widths, strict=True)):
            first = 100 * seed + 4 * rank
            self.xs.append(matrix((self.rows_of(rank), *middle, k), dtype, scaling[0], first))
            self.weights.append(matrix((n, k), dtype, scaling[1], first + 2))
        self.bias = whole_numbers((widths[ctx.rank],), dtype, 99) if bias else None
        x, weight = self.xs[ctx.rank], self.weights[ctx.rank]
        self.x, self.weight = place(ctx, x.values), place(ctx, weight.values)
        given = {"x_scales": x.scales, "weight_scale": weight.scales, "bias": self.bias}
        self.options = {name: place(ctx, t) for name, t in given.items() if t is not None}
        self.staged = algorithm == "staged"
        self.algorithm = "sequential" if self.staged else algorithm
        self.options |= {"sizes": self.sizes, "algorithm": self.algorithm, "out_dtype": dtype}
        self.expected = self.answer()
        self.plans = {}  # its own, since a call's key does not say whether it is staged

    def __call__(self, **options):
        function, choose = getattr(symfuse, self.op), self.module.choose

        def staging(plan, table, job, forced, *rest):
            able = any(it.name == self.route and not it.unmet(plan, job) for it in table)
            return choose(plan, table, job, self.route if self.staged and able else forced, *rest)

        with (
            mock.patch.object(self.module, "choose", staging),
            mock.patch.object(
                self.ctx._executor, "_plans", {} if self.ctx._executor.closed else self.plans
            ),
        ):
            return function(self.x, self.weight, self.ctx, **self.options | options)

    def check(self, result):
        self.ctx.synchronize()
        assert_same_bits(result + 0.0, self.expected + 0.0)  # the sign of a zero sum is free


class Gather(Gemm):
    op, module, route = "all_gather_matmul", gather, "staged"

    def rows_of(self, rank):
        return self.sizes[rank]

    def answer(self):
        gathered = torch.cat([x.exact for x in self.xs])
        return linear(gathered, self.weights[self.ctx.rank].exact, self.bias, self.dtype)


class Scatter(Gemm):
    op, module, route = "matmul_reduce_scatter", scatter, "direct"

    def rows_of(self, rank):
        return sum(self.sizes)

    def own_rows(self, x):
        return x.split(self.sizes)[self.ctx.rank]

    def answer(self):
        rows = [self.own_rows(x.exact) for x in self.xs]
        terms = [
            linear(x, weight.exact, None if rank else self.bias, self.dtype)
            for rank, (x, weight) in enumerate(zip(rows, self.weights, strict=True))
        ]
        return reference.reduce(terms)


class Everywhere(Scatter):
    """`sizes` only add up to its rows."""

    op, module, route = "matmul_all_reduce", all_reduce, "streamed"

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        del self.options["sizes"]

    def own_rows(self, x):
        return x


PATHS = [(kind, algorithm) for kind in (Gather, Scatter) for algorithm in ALGORITHMS]
PATHS += [(Everywhere, algorithm) for algorithm in ALGORITHMS[:2]]
