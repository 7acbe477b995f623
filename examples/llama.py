"""A sequence-parallel Llama, whose blocks begin and end in a fused GEMM.

Run it with: symfuse run -n 3 examples/llama.py --check

Between blocks each rank holds its own tokens. Within one it holds all tokens, and a share of the
heads or of the MLP's width. A column-parallel layer gathers the tokens on the way in. On the way
out a row-parallel one sums over the ranks, updates the residual and applies the next norm.
Transformers only loads the weights and supplies the rotary angles.
"""

import argparse
import sys
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

import symfuse
from symfuse import ColumnParallelLinear, NormResult, RowParallelLinear


def shard(weight: Tensor, ctx: symfuse.Context) -> Tensor:
    start, stop = symfuse.shard_range(len(weight), ctx.world_size, ctx.rank)
    return weight[start:stop].to(ctx.device)


def shard_sizes(count: int, ctx: symfuse.Context) -> list[int]:
    ranges = (symfuse.shard_range(count, ctx.world_size, rank) for rank in range(ctx.world_size))
    return [stop - start for start, stop in ranges]


def side_by_side(ctx: symfuse.Context, *linears: Any) -> ColumnParallelLinear:
    """Layers that have the same input as one, so that it is gathered once."""
    return ColumnParallelLinear(torch.cat([shard(linear.weight, ctx) for linear in linears]), ctx)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-high, low], dim=-1) * sin


class Layer:
    """This rank's share of a decoder layer, from after its first norm to after the next one's."""

    def __init__(self, layer: Any, next_norm: Any, ctx: symfuse.Context) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self.qkv = side_by_side(ctx, attention.q_proj, attention.k_proj, attention.v_proj)
        self.output = RowParallelLinear.from_linear(attention.o_proj, ctx)
        self.gate_up = side_by_side(ctx, mlp.gate_proj, mlp.up_proj)
        self.down = RowParallelLinear.from_linear(mlp.down_proj, ctx)
        self.mlp_norm = layer.post_attention_layernorm.weight.to(ctx.device)
        self.next_norm, self.eps = next_norm.weight.to(ctx.device), next_norm.variance_epsilon
        self.head_dim, kv_heads = attention.head_dim, attention.config.num_key_value_heads
        self.heads = [
            n * kv_heads // ctx.world_size for n in (attention.num_key_value_groups, 1, 1)
        ]
        # The KV cache: [1, heads, tokens so far, head_dim].
        self.keys = self.values = self.next_norm.new_empty(1, self.heads[1], 0, self.head_dim)

    def __call__(self, x: NormResult, sizes: list[int], cos: Tensor, sin: Tensor) -> NormResult:
        heads = self.attend(self.qkv(x.values, sizes=sizes), cos, sin)
        x = self.output(heads, norm_weight=self.mlp_norm, residual=x.residual, eps=self.eps)
        gate, up = self.gate_up(x.values, sizes=sizes).chunk(2, dim=1)
        hidden = F.silu(gate) * up
        return self.down(hidden, norm_weight=self.next_norm, residual=x.residual, eps=self.eps)

    def attend(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = qkv.view(1, len(qkv), -1, self.head_dim).transpose(1, 2).split(self.heads, dim=1)
        self.keys = torch.cat([self.keys, rotate(k, cos, sin)], dim=2)
        self.values = torch.cat([self.values, v], dim=2)
        # Only the prompt needs a mask: a later token comes alone and sees the whole cache.
        heads = F.scaled_dot_product_attention(
            rotate(q, cos, sin), self.keys, self.values, is_causal=len(qkv) > 1, enable_gqa=True
        )
        return heads.transpose(1, 2).reshape(len(qkv), -1)


class Llama:
    """This rank's share of the model. Call it with the prompt, then with one token at a time."""

    def __init__(self, model: Any, ctx: symfuse.Context) -> None:
        self.ctx, self.eps, self.position = ctx, model.config.rms_norm_eps, 0
        self.vocabulary = shard_sizes(model.config.vocab_size, ctx)
        self.embedding = shard(model.model.embed_tokens.weight, ctx)
        self.angles = model.model.rotary_emb
        layers = model.model.layers
        first, *norms = [*(layer.input_layernorm for layer in layers), model.model.norm]
        self.first_norm = first.weight.to(ctx.device)
        self.layers = [Layer(layer, norm, ctx) for layer, norm in zip(layers, norms, strict=True)]
        self.head = ColumnParallelLinear.from_linear(model.lm_head, ctx)

    def __call__(self, tokens: list[int]) -> Tensor:
        positions = torch.arange(self.position, self.position + len(tokens))
        self.position += len(tokens)
        partial, sizes = self.embed(tokens), shard_sizes(len(tokens), self.ctx)
        cos, sin = self.angles(partial, positions[None].to(self.ctx.device))
        x = symfuse.reduce_scatter_rmsnorm(partial, self.first_norm, self.ctx, eps=self.eps)
        for layer in self.layers:
            x = layer(x, sizes, cos, sin)
        logits = self.head(x.values, sizes=sizes)
        return symfuse.all_gather(logits, self.ctx, dim=1, sizes=self.vocabulary)

    def embed(self, tokens: list[int]) -> Tensor:
        """A partial sum: the rank that owns a token has its row, and the rest have zeros."""
        first, zeros = sum(self.vocabulary[: self.ctx.rank]), torch.zeros_like(self.embedding[0])
        mine = range(first, first + len(self.embedding))
        return torch.stack([self.embedding[t - first] if t in mine else zeros for t in tokens])


def load(name: str, layers: int | None, ranks: int) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    config = model.config
    if config.model_type != "llama" or config.attention_bias or config.mlp_bias:
        sys.exit(f"{name} is not a Llama without biases")
    if config.num_key_value_heads % ranks:
        sys.exit(f"{name}'s {config.num_key_value_heads} KV heads do not split over {ranks} ranks")
    if layers is not None:
        if not 1 <= layers <= config.num_hidden_layers:
            sys.exit(f"--layers must be from 1 to {config.num_hidden_layers}")
        model.model.layers, config.num_hidden_layers = model.model.layers[:layers], layers
    return model


def check(model: Any, tokens: list[int], logits: Tensor) -> None:
    """Transformers in fp32 is the truth, and its own bf16 run shows what bf16 rounding costs."""
    inputs = torch.tensor([tokens], device=logits.device)
    in_bf16 = model.to(logits.device)(inputs).logits[0]
    truth = model.float()(inputs).logits[0]
    ours, theirs = ((x - truth).square().mean(-1) for x in (logits, in_bf16))
    print(f"RMS logit error against fp32, {len(model.model.layers)} layers, {len(tokens)} tokens:")
    # The worst token keeps one wrong step from hiding among many right ones, but it is noisier.
    for name, pool, factor in (("overall", torch.mean, 2), ("worst token", torch.amax, 3)):
        error, usual = pool(ours).sqrt(), pool(theirs).sqrt()
        print(f"  {name}: symfuse {error:.4f}, bf16 Transformers {usual:.4f}")
        if not error <= factor * usual:
            sys.exit(f"check failed: more than {factor} times the error of bf16 Transformers")
    print("check passed")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description="Generate text with a sequence-parallel Llama.")
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="hub name or local folder")
    add("--prompt", default="What is the capital of France?")
    add("--tokens", type=int, default=16, help="generate at most this many")
    add("--layers", type=int, help="run only the first N layers")
    add("--check", action="store_true", help="compare logits with Transformers on one process")
    args = parser.parse_args()
    if args.tokens < 1:
        parser.error("--tokens must be at least 1")
    transformers.logging.disable_progress_bar()

    with symfuse.init() as ctx:
        model = load(args.model, args.layers, ctx.world_size)
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        chat = [{"role": "user", "content": args.prompt}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)

        llama = Llama(model, ctx)
        logits = [llama(prompt)]
        reply = [int(logits[-1][-1].argmax())]
        while len(reply) < args.tokens and reply[-1] != tokenizer.eos_token_id:
            logits.append(llama(reply[-1:]))
            reply.append(int(logits[-1][-1].argmax()))
        ctx.synchronize()

    if ctx.rank == 0:
        print(tokenizer.decode(reply, skip_special_tokens=True))
        if args.check:
            check(model, prompt + reply[:-1], torch.cat(logits))


if __name__ == "__main__":
    main()
