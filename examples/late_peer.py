"""How much of `all_gather_matmul` a rank has finished by the time that a late peer starts.

Run it with: symfuse run -n 4 examples/late_peer.py
"""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
import torch.distributed as dist

import symfuse

DELAY = 2.0  # Seconds: ample for any rank to do all that it can.


def finished_early(ctx: symfuse.Context, algorithm: str) -> float:
    """The share of this rank's result that is right before the last rank makes its call."""
    on_gpu = ctx.device.type == "cuda"
    rows, hidden, inner = (1024, 8192, 2048) if on_gpu else (64, 64, 64)
    x = torch.randn(rows, hidden, dtype=torch.bfloat16, device=ctx.device)
    weight = torch.randn(inner, hidden, dtype=torch.bfloat16, device=ctx.device)
    call = partial(symfuse.all_gather_matmul, x, weight, ctx, algorithm=algorithm)
    expected = call()
    out = torch.full_like(expected, torch.nan)
    side_stream = torch.cuda.stream(torch.cuda.Stream() if on_gpu else None)
    ctx.synchronize()

    late = ctx.rank == ctx.world_size - 1
    with ThreadPoolExecutor(1) as thread:  # On the CPU, a call returns only when it is done.
        running = None if late else thread.submit(call, out=out)
        time.sleep(DELAY)
        with side_stream:
            early = out.to("cpu", copy=True)
        dist.all_reduce(torch.zeros(1))  # A barrier on the hosts alone.
        running.result() if running else call(out=out)
    ctx.synchronize()
    assert torch.equal(out, expected)
    return (early == expected.cpu()).float().mean().item()


def main() -> None:
    with symfuse.init() as ctx:
        for algorithm in ("sequential", "overlapped"):
            shares = torch.zeros(ctx.world_size)
            shares[ctx.rank] = finished_early(ctx, algorithm)
            dist.all_reduce(shares)
            if ctx.rank == 0:
                punctual = (f"rank {r} {share:.0%}" for r, share in enumerate(shares[:-1].tolist()))
                print(f"{algorithm}, finished before the last rank started: {', '.join(punctual)}")


if __name__ == "__main__":
    main()
