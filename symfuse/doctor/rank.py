"""One rank of the self-test: both protocols, the heap and a fused norm.

Rank 0 also prints what the context has found out, on a line that starts with `MARK`.
"""

import json
import sys

import torch

import symfuse
from symfuse.doctor.paths import describe_paths
from symfuse.doctor.self_test import MARK


def main(device: str, timeout: float) -> None:
    with symfuse.init(device=device, timeout=timeout) as ctx:
        ramp = torch.arange(4 * 1024, dtype=torch.float32, device=ctx.device).view(4, 1024)
        total, weight = ramp * sum(range(ctx.world_size + 1)), torch.ones_like(ramp[0])
        x = ctx.empty(ramp.shape, ramp.dtype).copy_(ramp * (ctx.rank + 1))
        normed = symfuse.reduce_scatter_rmsnorm(x, weight, ctx, gather=True).values
        sums = {name: symfuse.all_reduce(x, ctx, algorithm=name) for name in ("packets", "direct")}
        ctx.synchronize()
        if ctx.rank == 0:
            print(MARK, json.dumps([ctx._obstacle, describe_paths(ctx)]), flush=True)
    for algorithm, result in sums.items():
        if not torch.equal(result, total):
            raise ArithmeticError(f"all_reduce gave a wrong result by the {algorithm} algorithm")
    if not torch.allclose(normed, torch.rms_norm(total, [1024], weight, 1e-6)):
        raise ArithmeticError("reduce_scatter_rmsnorm gave a wrong result")


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
