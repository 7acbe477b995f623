"""The operations on rows as cases: norms and quantisation."""

import functools
from typing import Any

import torch

import symfuse
from symfuse.bench.case import Call, Case, Trial
from symfuse.bench.formats import STATIC_SCALE, count_wrong, decode
from symfuse.bench.options import Options
from symfuse.bench.slots import Slot, Spec
from symfuse.bench.team import Team
from symfuse.runtime.sizes import round_up

EPS = 1e-6


class Rowwise(Case):
    """Has `rows` rows of `values`, and of `scales` if the format has a scale for each."""

    rows: int
    hidden: int

    def __init__(self, operation: str, options: Options, team: Team, rows: int) -> None:
        super().__init__(operation, options, team)
        self.sharded = operation in ("fused-norm", "fused-norm-grad", "all-gather-quant")
        shards = self.world_size if self.sharded else 1  # equal ones, as peers need
        self.rows, self.hidden = round_up(rows, shards), options.hidden
        self.own_rows = self.rows // shards
        first = self.rank % shards * self.own_rows
        self.own = slice(first, first + self.own_rows)
        self.whole = Spec((self.rows, self.hidden), self.dtype)
        self.shard = Spec((self.own_rows, self.hidden), self.dtype)
        self.size, self.count = self.whole.nbytes, self.rows * self.hidden

        usual = "fp8_static" if operation.endswith("all-reduce-norm") else "fp8_per_token"
        self.quant = None if options.quant == "none" else options.quant or usual
        self.static_scale = torch.tensor([STATIC_SCALE], device=self.device)
        self.format: Any = self.quant
        if self.quant == "fp8_static":
            self.format = symfuse.Quant(self.quant, scale=self.static_scale)
        self.encoded = self._encoded()
        self.encoded_bytes = sum(spec.nbytes for spec in self.encoded.values())
        if self.sharded and "scales" in self.encoded:
            # Each row's values, then its scales, so that a peer gathers both in one call.
            width = sum(round_up(spec.nbytes // self.rows, 16) for spec in self.encoded.values())
            self.spare = {"packed": Spec((self.rows, width), torch.uint8)}

    def _encoded(self) -> dict[str, Spec]:
        if self.quant is None:
            return {"values": self.whole}
        nothing = torch.empty(0, self.hidden, dtype=self.dtype, device=self.device)
        values, scales = symfuse.quantize(nothing, self.format)
        samples = {"values": values} | ({} if self.quant == "fp8_static" else {"scales": scales})
        return {name: Spec((self.rows, t.shape[1]), t.dtype) for name, t in samples.items()}

    def out(self, slot: Slot) -> Any:
        """The `out` argument."""
        if self.quant is None:
            return slot["values"]
        return slot["values"], slot.get("scales", self.static_scale)

    def wrong_values(self, pair: Any, exact: torch.Tensor) -> int:
        return count_wrong(decode(pair[0], pair[1], self.quant), exact, self.quant, self.dtype)

    def to_others(self, size: int) -> int:
        return size * (self.world_size - 1) // self.world_size


class Norm(Rowwise):
    """Returns (values, scales, residual)."""

    def __init__(self, operation: str, options: Options, team: Team, rows: int) -> None:
        super().__init__(operation, options, team, rows)
        self.weight = 1 + self.noise(self.hidden).flip(0) / 8
        self.inputs = {"x": self.whole, "residual": self.shard}
        self.outputs = self.encoded | {"residual_out": self.shard}
        gathered = self.encoded_bytes if self.sharded else self.size
        self.link_bytes = self.to_others(self.size + gathered)

    def trial(self) -> Trial:
        inputs = self.digits(self.count)
        x = inputs[self.rank] - 3.5  # centred, or the sum would drown the residual
        total = functools.reduce(torch.add, inputs) - 3.5 * self.world_size
        residual = self.noise(self.rows, self.hidden)
        h = total.view(self.rows, self.hidden) + residual
        y = torch.nn.functional.rms_norm(h.float(), (self.hidden,), self.weight.float(), EPS)

        def wrong(result: Any) -> int:
            return self.wrong_values(result, y) + int((result[2] != h[self.own]).sum())

        return Trial({"x": x, "residual": residual[self.own]}, wrong)

    def ours(self, slot: Slot, ctx: symfuse.Context, algorithm: str | None) -> Call:
        function: Any = symfuse.all_reduce_rmsnorm
        if self.sharded:
            function = functools.partial(symfuse.reduce_scatter_rmsnorm, gather=True)
        return self.bind(functools.partial(function, slot["x"]), slot, ctx, algorithm)

    def bind(self, function: Any, slot: Slot, ctx: symfuse.Context, algorithm: str | None) -> Call:
        """`function` has its first arguments, up to the norm's weight."""
        bound = functools.partial(
            function,
            self.weight,
            ctx,
            residual=slot["residual"],
            eps=EPS,
            quant=self.format,
            out=self.out(slot),
            residual_out=slot["residual_out"],
            algorithm=algorithm,
        )

        def call() -> Any:
            result = bound()
            return result.values, result.scales, result.residual

        return call


class AllGatherQuant(Rowwise):
    """Returns (values, scales)."""

    def __init__(self, operation: str, options: Options, team: Team, rows: int) -> None:
        super().__init__(operation, options, team, rows)
        self.inputs, self.outputs = {"x": self.shard}, self.encoded
        self.link_bytes = self.to_others(self.encoded_bytes)

    def trial(self) -> Trial:
        x = self.noise(self.rows, self.hidden)
        return Trial({"x": x[self.own]}, lambda pair: self.wrong_values(pair, x.float()))

    def ours(self, slot: Slot, ctx: symfuse.Context, algorithm: str | None) -> Call:
        keywords = {"quant": self.format, "out": self.out(slot), "algorithm": algorithm}
        return functools.partial(symfuse.all_gather_quant, slot["x"], ctx, **keywords)


class AllReduceQuant(Rowwise):
    """Returns `out`. Peers sum exactly."""

    def __init__(self, operation: str, options: Options, team: Team, rows: int) -> None:
        super().__init__(operation, options, team, rows)
        self.inputs, self.outputs = {"x": self.whole}, {"out": self.whole}
        self.link_bytes = 2 * self.to_others(self.encoded_bytes)

    def trial(self) -> Trial:
        inputs = [x.view(self.whole.shape) for x in self.digits(self.count)]
        exact = functools.reduce(torch.add, inputs).float()
        # Half a step on each of two ways: a sixteenth in e4m3, and 7 / 254 a term in int8.
        allowed = 0.14 * exact + 0.06 * self.world_size
        return Trial(
            {"x": inputs[self.rank]},
            lambda out: self.count - int(((out - exact).abs() <= allowed).sum()),
        )

    def ours(self, slot: Slot, ctx: symfuse.Context, algorithm: str | None) -> Call:
        keywords = {"quant": self.format, "out": slot["out"]}
        return functools.partial(symfuse.all_reduce, slot["x"], ctx, **keywords)


class Quantize(Rowwise):
    def __init__(self, operation: str, options: Options, team: Team, rows: int) -> None:
        super().__init__(operation, options, team, rows)
        self.inputs, self.outputs = {"x": self.whole}, self.encoded

    def trial(self) -> Trial:
        x = self.noise(self.rows, self.hidden)
        return Trial({"x": x}, lambda pair: self.wrong_values(pair, x.float()))

    def ours(self, slot: Slot, ctx: symfuse.Context, algorithm: str | None) -> Call:
        return functools.partial(symfuse.quantize, slot["x"], self.format)


class Dequantize(Rowwise):
    def __init__(self, operation: str, options: Options, team: Team, rows: int) -> None:
        super().__init__(operation, options, team, rows)
        self.inputs, self.outputs = self.encoded, {"out": Spec(self.whole.shape, torch.float32)}
        self.size = self.outputs["out"].nbytes

    def trial(self) -> Trial:
        values, scales = symfuse.quantize(self.noise(self.rows, self.hidden), self.format)
        exact = decode(values, scales, self.quant)
        inputs = {"values": values, "scales": scales}
        return Trial(inputs, lambda out: count_wrong(out, exact, None, torch.float32))

    def ours(self, slot: Slot, ctx: symfuse.Context, algorithm: str | None) -> Call:
        values, scales = self.out(slot)
        return functools.partial(symfuse.dequantize, values, scales, self.format)
