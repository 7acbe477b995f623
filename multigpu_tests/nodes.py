"""Contexts whose ranks pretend to be on several nodes.

On a GPU they use Gloo between those nodes, unless each rank has a GPU of its own, or NCCL 2.30 is
preloaded with NCCL_MULTI_RANK_GPU_ENABLE=1.
"""

from unittest import mock

import pytest
import torch.distributed as dist

from multigpu_tests.helpers import on
from symfuse.runtime.startup import topology


def on_nodes(layout, *values, slow=False):
    """A parameter set for these nodes, with a letter for each rank."""
    marks = [*on(len(layout)).marks, *[pytest.mark.slow] * slow]
    return pytest.param(layout, *values, marks=marks)


def spanning(new_context, layout, group=None, **options):
    """`layout` is indexed by the rank in `group`."""
    with mock.patch.object(topology, "node_identity", lambda: layout[dist.get_rank(group)]):
        return new_context(group, **{"heap_size": "8MiB"} | options)


def needs_nccl(ctx):
    if ctx._executor.nodes.backend != "nccl":
        pytest.skip("NCCL does not serve ranks that share a GPU: see multigpu_tests/nodes.py")
