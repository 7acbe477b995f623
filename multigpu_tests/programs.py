"""Random programs: calls that feed one another, with every rank's answers worked out beforehand."""

import itertools
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

import torch

import symfuse
from multigpu_tests.calls import HIDDEN
from multigpu_tests.helpers import delay, output
from tests import reference
from tests.formats import PER_TOKEN, PLAIN_FORMATS, as_quant
from tests.tensors import assert_same_bits, junk, random

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)
MOST_ELEMENTS = 60_000


class Palette(NamedTuple):
    """The choices that pick a kernel's variant. All others are free."""

    dtypes: tuple = (*FLOATS, *FLOATS, torch.float64, *INTEGERS)
    widths: tuple = (1, 6, 77, 128, HIDDEN, 2050)
    ops: tuple = ("sum", "avg", "min", "max")
    dims: tuple = (0, 0, 1)
    formats: tuple = (None, None, *PLAIN_FORMATS)


FEW_VARIANTS = Palette((torch.bfloat16,), (HIDDEN,), ("sum",), (0,), (PER_TOKEN,))
"""For a GPU, where each variant costs a compile. Other tests use these too."""


@dataclass(eq=False)
class Variable:
    """A tensor of the program. `tensor` is None until a call makes it."""

    values: list
    """What it holds on each rank, after the calls that have been drawn so far."""
    tensor: torch.Tensor | None = None
    direct: bool = False
    """Whether peers can access it in place."""


class Program:
    """Drawing it is collective. Running it involves the hosts in no meeting and no wait."""

    def __init__(self, ctx, seed, length, palette):
        self.ctx, self.palette, self.world = ctx, palette, ctx.world_size
        self.dice, self.own_dice = Random(seed), Random(f"{seed} {ctx.rank}")
        self.variables, self.steps = [], []
        draws = [self.all_reduce, self.reduce_scatter, self.all_gather, self.all_to_all]
        draws += [self.broadcast, self.all_gather_quant, self.norm, self.norm]
        while len(self.steps) < length:
            self.dice.choice(draws)()

    def run_and_check(self):
        seen, trace = [], []
        try:
            for text, call, results, expected in self.steps:
                trace.append(text)
                if self.own_dice.random() < 0.3:
                    delay(self.ctx, self.own_dice.random())
                for variable, tensor in zip(results, call(), strict=True):
                    variable.tensor = tensor
                seen.append([(v.tensor.clone(), e) for v, e in zip(results, expected, strict=True)])
            self.ctx.synchronize()
            trace.clear()
            for (text, *_), pairs in zip(self.steps, seen, strict=True):
                trace.append(text)
                for actual, expected in pairs:
                    assert_same_bits(actual, expected, any_nan=True)
            trace.append("the check that no call touched what it should not")
            for variable in self.variables:
                assert_same_bits(variable.tensor, variable.values[self.ctx.rank], any_nan=True)
        except Exception as error:
            error.add_note("in the last of:\n  " + "\n  ".join(trace))
            raise

    # Each of these draws one call.

    def all_reduce(self):
        x, op = self.operand(), self.dice.choice(self.palette.ops)
        total = [reference.reduce(x.values, op)] * self.world
        out = x if self.dice.random() < 0.3 else self.result(total)
        algorithm = self.algorithm(x.direct or out.direct, "packets", "relayed", "one_shot")
        self.add("all_reduce", x, {out: total}, op=op, out=out, algorithm=algorithm)

    def reduce_scatter(self):
        x, op, dim = self.operand(), *map(self.dice.choice, (self.palette.ops, self.palette.dims))
        length = x.values[0].shape[dim]
        sizes = self.dice.choice([None, self.split(length)])
        total = reference.reduce(x.values, op)
        shards = total.split(sizes or reference.shard_sizes(length, self.world), dim)
        out, algorithm = self.result(shards), self.algorithm(x.direct and not dim, "packets")
        options = {"op": op, "dim": dim, "sizes": sizes, "out": out, "algorithm": algorithm}
        self.add("reduce_scatter", x, {out: shards}, **options)

    def all_gather(self):
        dim = self.dice.choice(self.palette.dims)
        x = self.operand(ragged=dim)
        gathered = [torch.cat(x.values, dim)] * self.world
        out, sizes = self.result(gathered), [value.shape[dim] for value in x.values]
        algorithm = self.algorithm(out.direct and not dim, "packets")
        self.add(
            "all_gather", x, {out: gathered}, dim=dim, sizes=sizes, out=out, algorithm=algorithm
        )

    def all_to_all(self):
        dim, rank = self.dice.choice(self.palette.dims), self.ctx.rank
        x = self.operand(ragged=dim)
        lengths = [value.shape[dim] for value in x.values]
        equal = len(set(lengths)) == 1 and lengths[0] % self.world == 0
        sizes = None if equal else [self.split(length) for length in lengths]
        received = [reference.all_to_all(x.values, r, sizes, dim) for r in range(self.world)]
        out = x if equal and self.dice.random() < 0.3 else self.result(received)
        if equal:
            options = {"algorithm": self.algorithm(out.direct and not dim, "packets")}
        else:
            options = {"send_sizes": sizes[rank], "recv_sizes": [row[rank] for row in sizes]}
        self.add("all_to_all", x, {out: received}, dim=dim, out=out, **options)

    def broadcast(self):
        x, src = self.operand(), self.dice.randrange(self.world)
        algorithm = self.algorithm(x.direct, "packets")
        self.add("broadcast", x, {x: [x.values[src]] * self.world}, src=src, algorithm=algorithm)

    def all_gather_quant(self):
        x = self.operand(ragged=0, floats=True)
        if (fmt := self.format(x)) and any(map(len, x.values)):
            planes = reference.quantize(torch.cat(x.values), fmt)
            results = {Variable([plane] * self.world): [plane] * self.world for plane in planes}
            quant, sizes = as_quant(fmt, self.ctx.device), list(map(len, x.values))
            self.add("all_gather_quant", x, results, quant=quant, sizes=sizes)

    def norm(self):
        x = self.operand(floats=True)
        like, fmt = x.values[0], self.format(x) if len(x.values[0]) else None
        scatters, gather = self.dice.random() < 0.6, self.dice.random() < 0.7
        weight, residual = self.data(like.shape[1:], like.dtype), self.data(like.shape, like.dtype)
        y, h = reference.rmsnorm(reference.reduce(x.values), weight, residual)

        def dealt(rows, sharded):
            sizes = reference.shard_sizes(len(rows), self.world)
            return rows.split(sizes) if scatters and sharded else [rows] * self.world

        ys = dealt(y, not gather)
        planes = list(zip(*(reference.quantize(y, fmt) for y in ys), strict=True)) if fmt else [ys]
        residual = self.placed(dealt(residual, True))
        new_residual = residual if self.dice.random() < 0.5 else self.result(dealt(h, True))
        out = Variable(planes[0]) if fmt else self.result(ys)
        results = {out: planes[0]} | {Variable(p): p for p in planes[1:]}
        self.add(
            "reduce_scatter_rmsnorm" if scatters else "all_reduce_rmsnorm",
            x,
            results | {new_residual: dealt(h, True)},
            weight=weight.to(self.ctx.device),
            residual=residual,
            residual_out=new_residual,
            out=out,
            quant=as_quant(fmt, self.ctx.device),
            algorithm=self.algorithm(
                x.direct, *["packets", "relayed", "one_shot"] * (not scatters)
            ),
            **{"gather": gather} if scatters else {},
        )

    # What they draw from.

    def operand(self, ragged=None, floats=False):
        """An earlier tensor or a new one. Ranks may differ in dimension `ragged`."""

        def fits(values):
            shapes = {tuple(n for d, n in enumerate(v.shape) if d != ragged) for v in values}
            like = values[0]
            return (
                len(shapes) == 1
                and like.dtype in self.palette.dtypes
                and like.dim() == 2
                and all(v.shape[1] in self.palette.widths for v in values)
                and all(v.numel() <= MOST_ELEMENTS for v in values)
                and (not floats or (like.dtype in FLOATS and all(map(_moderate, values))))
            )

        earlier = [variable for variable in self.variables if fits(variable.values)]
        if earlier and self.dice.random() < 0.5:
            return self.dice.choice(earlier[-4:])
        dtype = self.dice.choice([t for t in self.palette.dtypes if t in FLOATS or not floats])
        rows = self.dice.choice([0, 1, 2, 3, 7, 29, self.world, 2 * self.world, 9 * self.world])
        shapes = [[rows, self.dice.choice(self.palette.widths)]] * self.world
        if ragged is not None and self.dice.random() < 0.4:
            sizes = self.split(shapes[0][ragged] * self.world)
            shapes = [[*shapes[0][:ragged], size, *shapes[0][ragged + 1 :]] for size in sizes]
        return self.placed([self.data(shape, dtype) for shape in shapes])

    def data(self, shape, dtype):
        return random(tuple(shape), dtype, self.dice.randrange(1 << 30))

    def result(self, values):
        """Where a call puts these: in a tensor of junk, or in one that it makes."""
        if self.dice.random() < 0.3:
            return Variable(values)
        return self.placed([junk(value.shape, value.dtype) for value in values])

    def placed(self, values):
        """Ranks agree on a heap tensor's layout. An ordinary one's is each rank's own choice."""
        heap, value = self.dice.random() < 0.5, values[self.ctx.rank]
        dice = self.dice if heap else self.own_dice
        layout = dice.choices(["dense", "misaligned", "strided"], [6, 1, 1])[0]
        room = output(self.ctx, junk((2 * value.numel() + 1,), value.dtype), heap)
        flat = {"dense": room, "misaligned": room[1:], "strided": room[::2]}[layout]
        tensor = flat[: value.numel()].view(value.shape).copy_(value)
        self.variables.append(Variable(values, tensor, heap and layout == "dense"))
        return self.variables[-1]

    def split(self, total):
        cuts = [0, *sorted(self.dice.randint(0, total) for _ in range(self.world - 1)), total]
        return [stop - start for start, stop in itertools.pairwise(cuts)]

    def format(self, x):
        odd = x.values[0].shape[1] % 2
        return self.dice.choice([f for f in self.palette.formats if not (f and f.is_fp4 and odd)])

    def algorithm(self, direct, *others):
        return self.dice.choice([None, "streamed", *others, *["direct"] * 3 * direct])

    def add(self, name, x, results, **options):
        def call():
            given = {k: v.tensor if isinstance(v, Variable) else v for k, v in options.items()}
            result = getattr(symfuse, name)(x.tensor, ctx=self.ctx, **given)
            if isinstance(result, symfuse.NormResult):
                return [t for t in (result.values, result.scales, result.residual) if t is not None]
            return result if isinstance(result, tuple) else [result]

        like = x.values[self.ctx.rank]
        plain = {k: v for k, v in options.items() if not isinstance(v, Variable | torch.Tensor)}
        text = f"{name} of {list(like.shape)} {like.dtype}, {plain}"
        expected = [values[self.ctx.rank] for values in results.values()]
        self.steps.append((text, call, list(results), expected))
        for variable, values in results.items():
            variable.values = values
            if variable not in self.variables:
                self.variables.append(variable)


def _moderate(value):
    """The references of the norm and the formats take finite values."""
    return bool((value.abs() < 1000).all())
