"""Every operation behind one interface, for the tests of what they all promise."""

import functools

import torch

import symfuse
from multigpu_tests.helpers import mine, output, per_rank, place
from tests import reference
from tests.formats import PER_TOKEN, as_quant
from tests.reference import Format
from tests.tensors import assert_same_bits, random

HIDDEN = 576  # most tests share it, and so share their compiled kernels
ALL = ("packets", "direct", "streamed")
ALL_REDUCES = (*ALL, "relayed", "one_shot")
ALGORITHMS = {
    "all_reduce": ALL_REDUCES,
    "reduce_scatter": ALL,
    "all_gather": ALL,
    "all_to_all": ALL,
    "broadcast": ALL,
    "quantized_all_reduce": ("streamed",),
    "reduce_scatter_rmsnorm": ALL,
    "all_reduce_rmsnorm": ALL_REDUCES,
    "all_gather_quant": ("direct", "streamed"),
}
OPERATIONS = list(ALGORITHMS)
PATHS = [(name, algorithm) for name in OPERATIONS for algorithm in ALGORITHMS[name]]


class Call:
    """One call, ready to run: this rank's input `x`, junk `outs`, and the `expected` results.

    `heap` says which of "x" and "out" lie on the heap; by default, both for the direct algorithm.
    A broadcast works in place, so its output is its input.
    """

    def __init__(
        self,
        ctx,
        name,
        algorithm=None,
        *,
        rows=5,
        hidden=HIDDEN,
        dtype=torch.bfloat16,
        seed=0,
        heap=None,
    ):
        if heap is None:
            heap = ("x", "out") if algorithm == "direct" else ()
        if (name, algorithm) == ("reduce_scatter_rmsnorm", "packets") and rows:
            rows = 1 + (rows - 1) % (2 * ctx.world_size)  # each of a rank's rows needs a program
        self.ctx, self.name, self.algorithm = ctx, name, algorithm
        self.op = name.removeprefix("quantized_")
        self._shape = (rows * ctx.world_size if name == "all_to_all" else rows, hidden)
        self._dtype = dtype
        self._options = {"algorithm": algorithm}
        self.xs = per_rank(ctx, self._shape, dtype, seed)
        self.x = mine(ctx, self.xs, "x" in heap)
        self._set_options()
        self.expected = self._answer()
        self.outs = [output(ctx, like, "out" in heap) for like in self.expected[: self._out_count]]
        if name == "broadcast":
            self.outs = [self.x]

    def __call__(self, fresh=False):
        """Run into `outs`, or into `fresh` tensors that the operation makes."""
        function = functools.partial(getattr(symfuse, self.op), self.x, **self._options)
        if self.name != "broadcast" and not fresh:
            out = self.outs[0] if len(self.outs) == 1 else tuple(self.outs)
            function = functools.partial(function, out=out)
        result = function(ctx=self.ctx)
        if self.name.endswith("rmsnorm"):
            return [t for t in (result.values, result.scales, result.residual) if t is not None]
        return list(result) if self.name == "all_gather_quant" else [result]

    def check(self, results):
        try:
            for result, expected in zip(results, self.expected, strict=True):
                assert_same_bits(result, expected)
        except AssertionError as error:
            error.add_note(f"in {self.name} of {self._shape} by {self.algorithm}")
            self.ctx.synchronize()  # a fault is the better explanation
            raise

    def refill(self, seed):
        """Put new data in the same input tensor."""
        self.xs = per_rank(self.ctx, self._shape, self._dtype, seed)
        self.x.copy_(self.xs[self.ctx.rank])
        self.expected = self._answer()

    @property
    def _out_count(self):
        return 2 if self.name in ("reduce_scatter_rmsnorm", "all_gather_quant") else 1

    def _set_options(self):
        ctx, name = self.ctx, self.name
        if name == "broadcast":
            self._options["src"] = ctx.world_size - 1
        if name == "quantized_all_reduce":
            self._options["quant"] = "int8_per_token"
        if name in ("reduce_scatter_rmsnorm", "all_gather_quant"):
            self._options["quant"] = as_quant(PER_TOKEN, ctx.device)
        if name.endswith("rmsnorm"):
            self._weight = random(self._shape[1:], self._dtype, seed=98)
            self._residual = residual = random(self._shape, self._dtype, seed=99)
            if name == "reduce_scatter_rmsnorm":
                self._options["gather"], residual = True, own_rows(ctx, residual)
            self._options.update(weight=place(ctx, self._weight), residual=place(ctx, residual))

    def _answer(self):
        ctx, xs = self.ctx, self.xs
        match self.name:
            case "all_reduce":
                return [reference.reduce(xs)]
            case "reduce_scatter":
                return [own_rows(ctx, reference.reduce(xs))]
            case "all_gather":
                return [torch.cat(xs)]
            case "all_to_all":
                return [reference.all_to_all(xs, ctx.rank)]
            case "broadcast":
                return [xs[-1]]
            case "quantized_all_reduce":
                return [reference.quantized_reduce(xs, Format("int8_per_token"))]
            case "all_gather_quant":
                return list(reference.quantize(torch.cat(xs), PER_TOKEN))
        y, h = reference.rmsnorm(reference.reduce(xs), self._weight, self._residual)
        if self.name == "all_reduce_rmsnorm":
            return [y, h]
        return [*reference.quantize(y, PER_TOKEN), own_rows(ctx, h)]


def own_rows(ctx, tensor):
    """This rank's shard of the tensor's rows, with the leading dimensions flattened."""
    rows = tensor.flatten(0, -2) if tensor.dim() > 1 else tensor[None]
    return rows.split(reference.shard_sizes(len(rows), ctx.world_size))[ctx.rank]


def run_and_check(ctx, name, algorithm=None, **options):
    call = Call(ctx, name, algorithm, **options)
    call.check(call())
