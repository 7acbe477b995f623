"""A tensor-parallel Llama with one fused kernel at every layer boundary.

Run it with: symfuse run -n 3 examples/llama.py --check

Each rank holds a share of the heads, of the MLP's width and of the vocabulary, so each block leaves
it with a partial sum. `reduce_scatter_rmsnorm` adds those up, updates the residual, normalises and
hands the result to all ranks. Transformers only loads the weights and supplies the rotary angles.
"""

import argparse
import sys
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

import symfuse


def shard(weight: Tensor, dim: int, ctx: symfuse.Context) -> Tensor:
    start, stop = symfuse.shard_range(weight.shape[dim], ctx.world_size, ctx.rank)
    return weight.narrow(dim, start, stop - start).contiguous().to(ctx.device)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-high, low], dim=-1) * sin


class Layer:
    """This rank's share of a decoder layer. Both blocks return partial sums."""

    def __init__(self, layer: Any, ctx: symfuse.Context) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self.head_dim = attention.head_dim
        self.qkv = [
            shard(p.weight, 0, ctx) for p in (attention.q_proj, attention.k_proj, attention.v_proj)
        ]
        self.output = shard(attention.o_proj.weight, 1, ctx)
        self.gate, self.up = (shard(p.weight, 0, ctx) for p in (mlp.gate_proj, mlp.up_proj))
        self.down = shard(mlp.down_proj.weight, 1, ctx)
        self.attention_norm = layer.input_layernorm.weight.to(ctx.device)
        self.mlp_norm = layer.post_attention_layernorm.weight.to(ctx.device)
        # The KV cache: [1, heads, tokens so far, head_dim].
        kv_heads = len(self.qkv[1]) // self.head_dim
        self.keys = self.values = self.output.new_empty(1, kv_heads, 0, self.head_dim)

    def attend(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = (
            F.linear(x, w).view(1, len(x), -1, self.head_dim).transpose(1, 2) for w in self.qkv
        )
        self.keys = torch.cat([self.keys, rotate(k, cos, sin)], dim=2)
        self.values = torch.cat([self.values, v], dim=2)
        # Only the prompt needs a mask: a later token comes alone and sees the whole cache.
        heads = F.scaled_dot_product_attention(
            rotate(q, cos, sin), self.keys, self.values, is_causal=len(x) > 1, enable_gqa=True
        )
        return F.linear(heads.transpose(1, 2).reshape(len(x), -1), self.output)

    def mlp(self, x: Tensor) -> Tensor:
        return F.linear(F.silu(F.linear(x, self.gate)) * F.linear(x, self.up), self.down)


class Llama:
    """This rank's share of the model. Call it with the prompt, then with one token at a time."""

    def __init__(self, model: Any, ctx: symfuse.Context) -> None:
        self.ctx, self.eps, self.position = ctx, model.config.rms_norm_eps, 0
        self.vocabulary = [
            range(*symfuse.shard_range(model.config.vocab_size, ctx.world_size, rank))
            for rank in range(ctx.world_size)
        ]
        self.embedding = shard(model.model.embed_tokens.weight, 0, ctx)
        self.angles = model.model.rotary_emb
        self.layers = [Layer(layer, ctx) for layer in model.model.layers]
        self.norm = model.model.norm.weight.to(ctx.device)
        self.head = shard(model.lm_head.weight, 0, ctx)

    def __call__(self, tokens: list[int]) -> Tensor:
        positions = torch.arange(self.position, self.position + len(tokens))
        self.position += len(tokens)
        partial = self.embed(tokens)
        cos, sin = self.angles(partial, positions[None].to(self.ctx.device))
        residual = None
        for layer in self.layers:
            x, residual = self.boundary(partial, residual, layer.attention_norm)
            x, residual = self.boundary(layer.attend(x, cos, sin), residual, layer.mlp_norm)
            partial = layer.mlp(x)
        x, _ = self.boundary(partial, residual, self.norm)
        sizes = [len(share) for share in self.vocabulary]
        return symfuse.all_gather(F.linear(x, self.head), self.ctx, dim=1, sizes=sizes)

    def embed(self, tokens: list[int]) -> Tensor:
        """A partial sum too: the rank that owns a token has its row, and the rest have zeros."""
        mine, zeros = self.vocabulary[self.ctx.rank], torch.zeros_like(self.embedding[0])
        return torch.stack([self.embedding[t - mine.start] if t in mine else zeros for t in tokens])

    def boundary(self, x: Tensor, residual: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return all rows of the normalised sum, and this rank's rows of the new residual."""
        result = symfuse.reduce_scatter_rmsnorm(
            x, weight, self.ctx, residual=residual, eps=self.eps, gather=True
        )
        return result.values, result.residual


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
    parser = argparse.ArgumentParser(description="Generate text with a tensor-parallel Llama.")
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
