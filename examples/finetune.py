"""Fine-tune a sequence-parallel Llama, save it, and go on with another number of ranks.

Run it with: symfuse run -n 3 examples/finetune.py --steps 25 --save step25
and then:    symfuse run -n 1 examples/finetune.py --steps 50 --resume step25 --check

The model is divided as in llama.py. Each block ends in `symfuse.autograd.reduce_scatter_rmsnorm`,
which sums over the ranks, updates the residual and applies the next norm. The embedding is frozen.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
import transformers
from llama import load, rotate, shard_sizes
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

import symfuse
from symfuse import ColumnParallelLinear, NormResult, RowParallelLinear


def interleaved(ctx: symfuse.Context, groups: int, *linears: Any) -> ColumnParallelLinear:
    """Layers that have the same input as one, whose rows are in one order at any world size."""
    rows = torch.cat([linear.weight.detach().unflatten(0, (groups, -1)) for linear in linears], 1)
    start, stop = symfuse.shard_range(groups, ctx.world_size, ctx.rank)
    return ColumnParallelLinear(rows[start:stop].flatten(0, 1).to(ctx.device, copy=True), ctx)


def copy_of(norm: Any, ctx: symfuse.Context) -> nn.Parameter:
    return nn.Parameter(norm.weight.detach().to(ctx.device, copy=True))


class Layer(nn.Module):
    """This rank's share of a decoder layer, from after its first norm to after the next one's."""

    def __init__(self, layer: Any, next_norm: Any, ctx: symfuse.Context) -> None:
        super().__init__()
        attention, mlp, config = layer.self_attn, layer.mlp, layer.self_attn.config
        projections = attention.q_proj, attention.k_proj, attention.v_proj
        self.qkv = interleaved(ctx, config.num_key_value_heads, *projections)
        self.output = RowParallelLinear.from_linear(attention.o_proj, ctx)
        self.mlp_norm = copy_of(layer.post_attention_layernorm, ctx)
        self.gate_up = interleaved(ctx, config.intermediate_size, mlp.gate_proj, mlp.up_proj)
        self.down = RowParallelLinear.from_linear(mlp.down_proj, ctx)
        self.next_norm = copy_of(next_norm, ctx)
        self.ctx, self.eps = ctx, config.rms_norm_eps
        self.queries, self.head_dim = attention.num_key_value_groups, attention.head_dim

    def forward(self, x: NormResult, sizes: list[int], cos: Tensor, sin: Tensor) -> NormResult:
        heads = self.attend(self.qkv(x.values, sizes=sizes), cos, sin)
        x = self.sum_and_norm(heads @ self.output.weight.T, self.mlp_norm, x)
        gate, up = self.gate_up(x.values, sizes=sizes).unflatten(1, (-1, 2)).unbind(2)
        return self.sum_and_norm(F.silu(gate) * up @ self.down.weight.T, self.next_norm, x)

    def sum_and_norm(self, partial: Tensor, weight: Tensor, before: NormResult) -> NormResult:
        return symfuse.autograd.reduce_scatter_rmsnorm(
            partial, weight, self.ctx, residual=before.residual, eps=self.eps
        )

    def attend(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        groups = qkv.view(1, len(qkv), -1, self.queries + 2, self.head_dim)
        q, k, v = (x.flatten(2, 3).transpose(1, 2) for x in groups.split([self.queries, 1, 1], 3))
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return heads.transpose(1, 2).reshape(len(qkv), -1)


class Llama(nn.Module):
    def __init__(self, model: Any, ctx: symfuse.Context) -> None:
        super().__init__()
        layers = model.model.layers
        first, *norms = [*(layer.input_layernorm for layer in layers), model.model.norm]
        self.first_norm = copy_of(first, ctx)
        self.layers = nn.ModuleList(Layer(*pair, ctx) for pair in zip(layers, norms, strict=True))
        self.embedding = model.model.embed_tokens.weight.detach().to(ctx.device)
        self.head = model.lm_head.weight.detach().to(ctx.device)
        self.ctx, self.eps, self.angles = ctx, model.config.rms_norm_eps, model.model.rotary_emb

    def forward(self, tokens: Tensor) -> Tensor:
        """This rank's term of the loss: that of its own tokens."""
        ctx, count = self.ctx, len(tokens) - 1
        sizes = shard_sizes(count, ctx)
        cos, sin = self.angles(self.embedding, torch.arange(count, device=ctx.device)[None])
        partial = self.embedding[tokens[:-1]] * (ctx.rank == 0)
        x = symfuse.autograd.reduce_scatter_rmsnorm(partial, self.first_norm, ctx, eps=self.eps)
        for layer in self.layers:
            x = layer(x, sizes, cos, sin)
        targets = tokens[1:].split(sizes)[ctx.rank]
        return F.cross_entropy(x.values @ self.head.T, targets, reduction="sum") / count

    def sum_norm_gradients(self) -> None:
        """Every rank has the norms' weights, and the term of their gradient for its own tokens."""
        terms: list[Any] = [p.grad for name, p in self.named_parameters() if name.endswith("_norm")]
        for term, total in zip(
            terms, symfuse.all_reduce(torch.stack(terms), self.ctx), strict=True
        ):
            term.copy_(total)


def training_state(model: Llama, optimizer: torch.optim.AdamW) -> dict[str, Any]:
    """The weights and AdamW's state, which `dcp.load` fills in place."""
    state = symfuse.sharded_state_dict(model)
    for name, parameter in model.named_parameters():
        like, own = state[name], optimizer.state[parameter]
        state[f"{name}/step"] = own.setdefault("step", torch.tensor(0.0))
        for key in ("exp_avg", "exp_avg_sq"):
            moment = own.setdefault(key, torch.zeros_like(parameter))
            if isinstance(like, DTensor):
                layout: dict[str, Any] = {"shape": like.shape, "stride": like.stride()}
                moment = DTensor.from_local(moment, like.device_mesh, like.placements, **layout)
            state[f"{name}/{key}"] = moment
    return state


def check(model: Any, batches: Tensor, lr: float, losses: dict[int, float]) -> None:
    """Train Transformers' own model in one process, from the first step on."""
    model.to(batches.device)
    model.model.embed_tokens.requires_grad_(False)
    model.lm_head.requires_grad_(False)
    optimizer, expected = torch.optim.AdamW(model.parameters(), lr), []
    for tokens in batches:
        loss = F.cross_entropy(model(tokens[None, :-1], use_cache=False).logits[0], tokens[1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    error = torch.tensor([loss / expected[step] - 1 for step, loss in losses.items()]).abs().max()
    print(f"the loss differs from one process's by at most {error:.1e} of it")
    if not error < 1e-4:
        sys.exit("check failed: that is more than rounding")
    print("check passed")


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune a sequence-parallel Llama in fp32.")
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="hub name or local folder")
    add("--text", type=Path, default=Path(__file__), help="what to train on; by default this file")
    add("--steps", type=int, default=50, help="stop once this many are done, resumed ones included")
    add("--tokens", type=int, default=64, help="in each step")
    add("--lr", type=float, default=5e-5)
    add("--layers", type=int, help="keep only the first N layers")
    add("--save", help="a folder for the checkpoint after the last step")
    add("--resume", help="the folder of a checkpoint")
    add("--check", action="store_true", help="compare the loss with Transformers on one process")
    args = parser.parse_args()
    if min(args.steps, args.tokens) < 1:
        parser.error("--steps and --tokens must be at least 1")
    transformers.logging.disable_progress_bar()

    with symfuse.init() as ctx:
        whole = load(args.model, args.layers, ctx.world_size).float()
        if whole.config.intermediate_size % ctx.world_size:
            sys.exit(f"the MLP's width does not split over {ctx.world_size} ranks")
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        if not (text := tokenizer.encode(args.text.read_text())):
            sys.exit(f"{args.text} is empty")
        places = torch.arange(args.steps * (args.tokens + 1)).view(args.steps, -1)
        batches = torch.tensor(text)[places % len(text)].to(ctx.device)

        model = Llama(whole, ctx)
        optimizer, done, losses = torch.optim.AdamW(model.parameters(), args.lr), 0, {}
        if args.resume:
            dcp.load(state := training_state(model, optimizer), checkpoint_id=args.resume)
            if (done := int(state["first_norm/step"])) >= args.steps:
                sys.exit(f"{args.resume} has had {done} steps: --steps must be more")
        for step in range(done, args.steps):
            term = model(batches[step])
            term.backward()
            model.sum_norm_gradients()
            optimizer.step()
            optimizer.zero_grad()
            losses[step] = symfuse.all_reduce(term.detach()[None], ctx).item()
            if ctx.rank == 0:
                print(f"step {step + 1}: loss {losses[step]:.4f}", flush=True)
        ctx.synchronize()
        if args.save:
            dcp.save(training_state(model, optimizer), checkpoint_id=args.save)

    if ctx.rank == 0 and args.check:
        check(whole, batches, args.lr, losses)


if __name__ == "__main__":
    main()
