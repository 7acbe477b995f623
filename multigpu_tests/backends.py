"""Process groups of the "symfuse" backend for tests, beside the ranks' default Gloo group."""

import contextlib
import datetime
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from functorch.compile import make_boxed_func

import symfuse

TIMEOUT = datetime.timedelta(seconds=60)

# Every rank compiles, so the quick run has one rank and stops before Inductor generates code.
each_compiler = pytest.mark.parametrize(
    "compiler",
    [
        pytest.param("aot_eager", marks=pytest.mark.ranks(1)),
        pytest.param("inductor", marks=[pytest.mark.ranks(2), pytest.mark.inductor]),
    ],
)


@contextlib.contextmanager
def symfuse_group(ctx, ranks=None, timeout=TIMEOUT, overlap="0"):
    """None on a rank that is not in it."""
    if ctx.device.type == "cpu" and torch.cuda.is_available():
        pytest.skip("on a node with GPUs, the backend gives CPU tensors to Gloo")
    with mock.patch.dict(os.environ, SYMFUSE_OVERLAP=overlap):
        group = dist.new_group(ranks, timeout, "symfuse")
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        yield None
        return
    try:
        yield group
    finally:
        dist.destroy_process_group(group)


def calls(group):
    """How often each operation ran on the kernels, and how often on NCCL or Gloo."""
    ours, theirs = {}, {}
    for operation, entry in symfuse.group_stats(group).items():
        for path, count in entry["paths"].items():
            counts = theirs if path in ("nccl", "gloo") else ours
            counts[operation] = counts.get(operation, 0) + count
    return ours, theirs


def fused(model, compiler, **settings):
    """`model` compiled with the fusion pass, and a list that gets the fused calls' arguments.

    Unless `compiler` is Inductor, the graph that its passes leave is run as it is.
    """
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.fx_passes.post_grad import post_grad_passes, view_to_reshape
    from torch._inductor.virtualized import V

    from symfuse.integrations.inductor import FusionPass

    sites = []

    class Recording(FusionPass):
        def __call__(self, graph):
            super().__call__(graph)
            op = torch.ops.symfuse.all_reduce_rmsnorm.default
            names = [argument.name for argument in op._schema.arguments]
            calls = (node for node in graph.nodes if node.target is op)
            sites.extend(dict(zip(names, node.args, strict=True)) for node in calls)

        def uuid(self):
            return None  # A cached graph would skip the pass.

    def passes_only(graph, inputs, **_):
        view_to_reshape(graph)
        with V.set_fake_mode(torch._guards.detect_fake_mode(inputs)):
            post_grad_passes(graph, is_inference=True)
        return make_boxed_func(graph)

    def without_code(graph, inputs, options):
        with torch._functorch.config.patch(enable_autograd_cache=False):
            return compile_fx(graph, inputs, passes_only, options)

    torch.compiler.reset()
    backend = compiler if compiler == "inductor" else without_code
    options = {"post_grad_custom_post_pass": Recording(**settings)}
    return torch.compile(model, fullgraph=True, backend=backend, options=options), sites
