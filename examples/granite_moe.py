"""One real MoE layer of Granite, with its 32 experts spread over the ranks.

Run it with: symfuse run -n 2 examples/granite_moe.py

Each rank takes a share of a prompt's tokens, as they reach that layer in the real model. The result
is compared with Transformers' own block. The model is a download of 2.7 GB.
"""

import argparse
import sys
from typing import Any

import torch
import transformers
from torch import Tensor

import symfuse


def load(name: str, layer: int, prompt: str) -> tuple[Any, Tensor]:
    """The MoE block of that layer, and its input `[1, tokens, hidden]` for the prompt."""
    transformers.logging.set_verbosity_error()  # Or it lists the layers that are left out.
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModel.from_pretrained(
        name, dtype=torch.bfloat16, num_hidden_layers=layer + 1
    )
    block, seen = model.layers[layer].block_sparse_moe, []
    with block.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        model(torch.tensor([transformers.AutoTokenizer.from_pretrained(name).encode(prompt)]))
    return block, seen[0]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description="Run one MoE layer of Granite, expert-parallel.")
    add = parser.add_argument
    add("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="hub name or folder")
    add("--layer", type=int, default=1)
    add("--prompt", default="A mixture of experts sends each token to a few of its many networks.")
    args = parser.parse_args()

    block, x = load(args.model, args.layer, args.prompt)
    with symfuse.init() as ctx:
        tokens = x.shape[1]
        shares = [symfuse.shard_range(tokens, ctx.world_size, r) for r in range(ctx.world_size)]
        sizes = [stop - start for start, stop in shares]
        layer = symfuse.MoE.from_transformers(block, ctx, max_tokens=max(sizes))
        own = x[0].split(sizes)[ctx.rank].to(ctx.device)
        # The routing is gathered too: in another batch or type, near ties can fall the other way.
        result, ids, weights = (
            symfuse.all_gather(part, ctx, sizes=sizes).cpu()
            for part in (layer(own), *layer.router(own))
        )
        ctx.synchronize()

    if ctx.rank == 0:
        in_bf16 = block.experts(x[0], ids, weights)
        truth = block.experts.float()(x[0].float(), ids, weights.float())
        ours, theirs = (torch.dist(y.float(), truth) / truth.norm() for y in (result, in_bf16))
        print(f"{tokens} tokens, {len(ids.unique())} experts in use, {ctx.world_size} ranks")
        print(f"relative error against fp32: symfuse {ours:.4f}, bf16 Transformers {theirs:.4f}")
        if not ours <= 2 * theirs:
            sys.exit("check failed: more than twice the error of bf16 Transformers")
        print("check passed")


if __name__ == "__main__":
    main()
