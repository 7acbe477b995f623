"""A valid call of each operation in the table, and variations of it.

Arguments are found by their names, and variations by their annotations. So a new operation or
keyword is covered as it stands, or else fails here with the name that needs a value.
"""

import dataclasses
import inspect

import torch
from torch.utils._pytree import tree_flatten

import symfuse
from symfuse.api.operations import OPERATIONS
from symfuse.fused.norm.request import NormRequest
from symfuse.runtime.calls import Buffer
from symfuse.runtime.calls.key import tensors_in
from symfuse.runtime.calls.request import is_written
from tests.experts import normal

NAMES = list(OPERATIONS)
COLLECTIVES = [name for name in NAMES if OPERATIONS[name].is_collective]
HIDDEN, INT8, FP8 = 64, "int8_per_token", "fp8_per_token"


def tensors_of(result):
    """Those of a result or an argument. What lies past a dispatch's counts is undefined."""
    if isinstance(result, symfuse.DispatchResult):
        return [result.counts, result.tokens.flatten(0, -2)[:1]]
    if isinstance(result, symfuse.NormResult):
        result = [getattr(result, field.name) for field in dataclasses.fields(result)]
    return [leaf for leaf in tree_flatten(result)[0] if isinstance(leaf, torch.Tensor)]


class Sample:
    def __init__(self, ctx, name):
        self.ctx, self.name, self.kind = ctx, name, OPERATIONS[name]
        self.function = getattr(symfuse, self.kind.name)
        self.parameters = inspect.signature(self.function).parameters
        self.fields = [field for field in self.kind.arguments() if field.name in self.parameters]
        self.rows = 2 * ctx.world_size
        needed = [field.name for field in self.fields if field.default is dataclasses.MISSING]
        self.arguments = {name: self.value(name) for name in needed}
        if "src" in self.parameters:
            self.arguments["src"] = ctx.world_size - 1

    def __call__(self, **changes):
        context = {"ctx": self.ctx} if self.kind.is_collective else {}
        return self.function(**context | self.arguments | changes)

    def tensor(self, *shape, dtype=torch.bfloat16):
        return normal(shape, dtype, seed=len(shape)).to(self.ctx.device)

    def experts(self, **options):
        return symfuse.Experts(self.tensor(1, 32, HIDDEN), self.tensor(1, HIDDEN, 16), **options)

    def value(self, name):
        world, rows, is_gemm = self.ctx.world_size, self.rows, "matmul" in self.name
        match name:
            case "x" | "shared_output":
                return self.tensor(rows, HIDDEN)
            case "y" if "topk_rows" in self.parameters:
                return self.tensor(rows, HIDDEN)
            case "weight" if is_gemm:
                return self.tensor(HIDDEN, HIDDEN)
            case "weight" | "norm_weight" | "bias":
                return self.tensor(HIDDEN)
            case "residual":
                return self.tensor(rows // world if "scatter" in self.name else rows, HIDDEN)
            case "quant":
                return FP8 if "topk_ids" in self.parameters else INT8
            case "values" | "scales":
                return symfuse.quantize(self.value("x"), INT8)[name == "scales"]
            case "experts" | "shared":
                return self.experts()
            case "topk_ids" | "topk_rows":
                return (torch.arange(rows, device=self.ctx.device) % world)[:, None]
            case "topk_weights":
                return self.tensor(rows, 1, dtype=torch.float32)
            case "num_experts":
                return world
            case "max_tokens":
                return rows
            case "y":
                return self.tensor(1, world * rows, HIDDEN)
            case "handle":
                return Sample(self.ctx, "dispatch")().handle
        raise NotImplementedError(f"{self.name} needs a sample value of {name}")

    def variations(self):
        """For each argument, two changes to the call that differ in it. The second may be None."""
        for field in self.fields:
            if not is_written(field):
                yield field.name, *self._variation(field)

    def _variation(self, field):
        name, world, rows = field.name, self.ctx.world_size, self.rows
        base = {}
        if "norm_weight" in self.parameters and name in [f.name for f in NormRequest.arguments()]:
            base = {"norm_weight": self.value("norm_weight")}
        match name:
            case "x_scales" | "weight_scale":
                return {}, self._in_fp8()
            case "out_dtype":
                return self._in_fp8(), self._in_fp8() | {name: torch.float16}
            case "x" | "y" | "values" | "scales":
                return {}, None
            case "weight" if "matmul" in self.name:
                return {}, None
            case "topk_ids" | "topk_rows":
                return {}, {name: self.value(name).int()}
            case "layout":
                other = "packed"
            case "first_expert":
                other = 1
            case "op":
                other = "avg"
            case "dim" | "concat_dim":
                other = 1
            case "src":
                other = 0
            case "sizes" if "gather" in self.name:
                other = [rows] + [1] * (world - 1)
            case "sizes":
                other = [rows] + [0] * (world - 1)
            case "send_sizes" | "recv_sizes":
                return {}, dict.fromkeys(["send_sizes", "recv_sizes"], [2] * world)
            case "quant" if self.name == "dequantize":
                return {}, None
            case "quant":
                other = "fp8_per_group"
            case "algorithm":
                names = [algorithm.name for algorithm in self.kind.algorithms]
                return (
                    ({name: names[0]}, {name: names[-1]})
                    if len(names) > 2 or "matmul" in self.name
                    else ({}, None)
                )
            case "experts":
                other = self.experts(activation="gelu")
            case "num_experts" | "max_tokens":
                other = 2 * self.value(name)
            case "handle":
                return {name: self.value(name)}, {name: self.arguments[name]}
            case _ if field.type is bool:
                other = not field.default
            case _ if field.type is float:
                other = field.default + 0.5
            case _ if field.type is Buffer:
                other = self.value(name).half()
            case _:
                other = self.value(name)
        return base, base | {name: other}

    def _in_fp8(self):
        pairs = [("x", "x_scales"), ("weight", "weight_scale")][: 1 + ("weight" in self.parameters)]
        quantised = (
            zip(pair, symfuse.quantize(self.value(pair[0]), FP8), strict=True) for pair in pairs
        )
        return {name: tensor for pair in quantised for name, tensor in pair}

    def outs(self, **changes):
        """A value for each argument that a result can be written to."""
        result, names = self(**changes), [f.name for f in self.fields if is_written(f)]
        made = [torch.zeros_like(tensor) for tensor in tensors_of(result)]
        quantised = "quant" in self.arguments | changes and self.name != "all_reduce_quant"
        outs = {}
        if "out" in names:
            outs["out"] = tuple(made[:2]) if quantised else made[0]
        if isinstance(result, symfuse.NormResult):
            outs["residual_out"] = torch.zeros_like(result.residual)
        return outs

    def calls(self):
        """The arguments of every variation, with tensors to write to."""
        for changes in [{}, *(other for *_, other in self.variations() if other)]:
            yield self.arguments | changes | self.outs(**changes)

    def tensor_places(self):
        """For each tensor argument: its name, the tensor, and a call with another in its place."""
        seen = set()
        for arguments in self.calls():
            for name, value in arguments.items():
                parts = value if type(value) is tuple else (value,)
                for index, part in enumerate(parts):
                    if isinstance(part, torch.Tensor) and (name, index) not in seen:
                        seen.add((name, index))
                        yield name, part, self._replacing(arguments, name, index)

    def _replacing(self, arguments, name, index):
        def call(tensor):
            value = arguments[name]
            if type(value) is tuple:
                tensor = (*value[:index], tensor, *value[index + 1 :])
            return self(**arguments | {name: tensor})

        return call

    def written(self, arguments):
        """The tensors that such a call changes."""
        names = [field.name for field in self.fields if is_written(field)]
        if self.name == "broadcast" and self.ctx.rank != arguments["src"]:
            names = ["x"]
        return [tensor for name in names for tensor in tensors_in(arguments.get(name)).values()]
