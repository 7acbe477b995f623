"""Which path each operation takes at each size, from the plans of a real context. Nothing runs."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import torch

from symfuse.api.context import Context
from symfuse.api.operations import OPERATIONS
from symfuse.multinode import handover
from symfuse.runtime.calls import Buffer
from symfuse.runtime.calls.node import NodeExecutor
from symfuse.runtime.launch.buffers import row_major
from symfuse.runtime.sizes import format_size
from symfuse.runtime.startup import tuning
from symfuse.runtime.startup.connect import HANDOVER

_PLAIN = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast")
_NORMS = ("all_reduce_rmsnorm", "reduce_scatter_rmsnorm")
_HIDDEN = 4096
_SIZES = [1 << power for power in range(10, 28)]


def describe_paths(ctx: Context) -> str:
    executor = ctx._executor
    if not isinstance(executor, NodeExecutor):
        return "every operation goes through NCCL or Gloo, at every size"
    comm = executor.comm
    if comm.links:
        basis = f"{comm.links.kinds}, {comm.links.gbps:g} GB/s a rank"
    elif 0 < comm.ranks_per_gpu < comm.world_size:
        basis = f"the data sheet's {comm.link_gbps:g} GB/s, as the driver did not tell the links"
    else:
        basis = "ranks on one device"
    lines = [
        f"bf16, by the size of the largest tensor; norms have rows of {_HIDDEN}",
        f"the cost model assumes {basis}",
    ]
    if comm.choices:
        lines.append(f"the tuning table is {tuning.path_for(comm.hardware, comm.world_size)}")
    for operation in (*_PLAIN, *_NORMS):
        for placement in ("ordinary", "heap"):
            why = "tuning table" if f"{operation}/{placement}" in comm.choices else "cost model"
            ranges = _ranges(_paths(executor, operation, placement == "heap"))
            lines.append(f"{operation}, {placement} ({why}): {ranges}")
        library = comm.choices.get(f"{operation}/{tuning.LIBRARY}", [])
        if operation in handover.OPERATIONS and any(name == tuning.NCCL for _, name in library):
            lines.append(f"{operation}, with {HANDOVER}=1: {_ranges(iter(library))}")
    return "\n".join(lines)


def _ranges(steps: Iterator[tuple[int, str]]) -> str:
    (_, first), *rest = (next(run) for _, run in groupby(steps, lambda step: step[1]))
    return ", ".join([first, *(f"{name} from {format_size(size)}" for size, name in rest)])


def _paths(executor: NodeExecutor, operation: str, on_heap: bool) -> Iterator[tuple[int, str]]:
    group, world = executor.group, executor.group.world_size
    heap = executor.heap.addresses.start + executor.heap.workspace.nbytes

    def buffer(slot: int, shape: tuple[int, ...], address: int) -> Buffer:
        return Buffer(slot, address, shape, row_major(shape), torch.bfloat16, group.device)

    for size in _SIZES:
        tensors: dict[str, Any]
        start = heap if on_heap else 1 << 60
        if operation in _NORMS:
            if size < 2 * _HIDDEN:
                continue
            x = buffer(0, (size // 2 // _HIDDEN, _HIDDEN), start)
            tensors = {"x": x, "weight": buffer(1, (_HIDDEN,), 1 << 61)}
        else:
            shard = size // 16 // world * 8
            whole, own = (world, shard), (1, shard)
            x = buffer(0, own if operation == "all_gather" else whole, start)
            out = buffer(1, own if operation == "reduce_scatter" else whole, start + x.nbytes)
            tensors = {"x": x} if operation == "broadcast" else {"x": x, "out": out}
        _, plan = executor.survey(
            OPERATIONS[operation](group=group, **tensors), [*tensors.values()]
        )
        assert plan.record
        yield size, plan.record[0][1]
