"""A rank of test_nodes_network.py. It writes what it saw to `FOLDER/RANK.json`."""

import json
import sys
import time
from pathlib import Path

import torch

import symfuse
from multigpu_tests.helpers import per_rank
from tests import reference
from tests.formats import PER_TOKEN, assert_same_quantized
from tests.reference.nodes import reduce_across
from tests.tensors import assert_same_bits

folder, layout, timeout, ending = Path(sys.argv[1]), sys.argv[2], float(sys.argv[3]), sys.argv[4]
torch.set_num_threads(1)


def reduce_until_cut(ctx, xs):
    (folder / f"{ctx.rank}.running").touch()
    try:
        while True:  # The test's deadline bounds it.
            start = time.monotonic()
            assert_same_bits(symfuse.all_reduce(xs[ctx.rank], ctx), reduce_across(xs, layout))
    except symfuse.SymfuseError as error:
        return {"kind": type(error).__name__, "error": str(error), "s": time.monotonic() - start}


with symfuse.init("4MiB", "cpu", timeout=120) as ctx:
    xs, weight = per_rank(ctx, (4, 32)), per_rank(ctx, (32,))[0]
    result = symfuse.reduce_scatter_rmsnorm(
        xs[ctx.rank], weight, ctx, quant="fp8_per_token", gather=True
    )
    normed, _ = reference.rmsnorm(reduce_across(xs, layout), weight)
    assert_same_quantized((result.values, result.scales), reference.quantize(normed, PER_TOKEN))
    report = {"paths": list(ctx.stats()["reduce_scatter_rmsnorm"]["paths"])}
    if ending == "cut":
        # Processes start at their own pace, so only this context has the short timeout.
        impatient = symfuse.Context(heap_size="1MiB", device="cpu", timeout=timeout)
        with impatient:
            report |= reduce_until_cut(impatient, xs)
    (folder / f"{ctx.rank}.json").write_text(json.dumps(report))
    if ending == "cut":
        # torchrun ends the other ranks once one has failed.
        while len(list(folder.glob("*.json"))) < ctx.world_size:
            time.sleep(0.05)
        raise RuntimeError(report["error"])
