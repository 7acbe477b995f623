"""What the fused norm costs besides its tensors: start-up, and time and memory as rows grow.

Run it twice, so that Triton's cache is warm: symfuse run -n 2 --mps examples/footprint.py
"""

import argparse
import os
import time

import torch
import torch.distributed as dist

import symfuse

HIDDEN, REPEATS, MIB = 7168, 15, 1 << 20


def slowest(seconds: float) -> float:
    most = torch.tensor(seconds)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return most.item()


def used_on_gpu(device: torch.device) -> int:
    """By all processes, once each has given back what PyTorch had cached."""
    if device.type != "cuda":
        return 0
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    dist.barrier()
    free, total = torch.cuda.mem_get_info(device)
    dist.barrier()
    return total - free


def measure(ctx: symfuse.Context, rows: int) -> tuple[float, int, int]:
    """Seconds a call, the bytes of its tensors, and the most that it allocates beside them."""
    first, last = symfuse.shard_range(rows, ctx.world_size, ctx.rank)
    x = torch.ones(rows, HIDDEN, dtype=torch.bfloat16, device=ctx.device)
    residual, weight = torch.zeros_like(x[first:last]), torch.ones_like(x[0])
    values = torch.empty_like(x, dtype=torch.int8)
    scales = x.new_empty(rows, 1, dtype=torch.float32)
    on_gpu = ctx.device.type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()

    for calls in (1, REPEATS):  # The first loads the kernel.
        started = time.perf_counter()
        for _ in range(calls):
            symfuse.reduce_scatter_rmsnorm(
                *(x, weight, ctx),
                residual=residual,
                residual_out=residual,
                quant="int8_per_token",
                gather=True,
                out=(values, scales),
            )
        ctx.synchronize()
    seconds = (time.perf_counter() - started) / REPEATS
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() if on_gpu else 0
    assert values.min() == 127 and residual.min() == (1 + REPEATS) * ctx.world_size
    return slowest(seconds), sum(t.nbytes for t in (x, residual, values, scales)), extra


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[8192, 81920])
    row_counts = parser.parse_args().rows

    dist.init_process_group("gloo")
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    x = torch.ones(8, HIDDEN, dtype=torch.bfloat16, device=device)
    before, started = used_on_gpu(device), time.perf_counter()
    with symfuse.Context(device=device) as ctx:
        opened = time.perf_counter()
        symfuse.reduce_scatter_rmsnorm(x, x[0], ctx, quant="int8_per_token", gather=True)
        ctx.synchronize()
        opening, calling = opened - started, time.perf_counter() - opened
        lines = [f"context {slowest(opening):.2f} s, first call {slowest(calling):.2f} s"]
        for rows in row_counts:
            seconds, tensors, extra = measure(ctx, rows)
            lines.append(
                f"{rows} rows: {seconds * 1e6:.0f} us; a rank's tensors {tensors / MIB:.0f} MiB, "
                f"temporaries {extra / MIB:.0f} MiB; "
                f"all contexts on this GPU {(used_on_gpu(device) - before) / MIB:.0f} MiB"
            )
        if ctx.rank == 0:
            print(*lines, sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
