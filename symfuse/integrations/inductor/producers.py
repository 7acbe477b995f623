"""Having the op that produces a collective's input write it to the pool.

The pass puts `pooled`, which returns its argument, between the two. Its lowering makes that buffer
one of Inductor's communication buffers, which only others of their kind reuse. So all layers of a
graph share one allocation, and Inductor still chooses and fuses the producer's kernel.
"""

import enum
import logging
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from symfuse.api.context import by_name
from symfuse.integrations import pooling
from symfuse.integrations.inductor.graphs import VIEWS, emit, is_op, value
from symfuse.integrations.ops import GROUP_PREFIX
from symfuse.runtime import torch_private
from symfuse.runtime.errors import SymfuseError
from symfuse.runtime.torch_private import never_compiled


class _Kind(enum.Enum):
    POOL = "symfuse pool"


def pool_input(consumer: Node, x: Node, ctx: str) -> None:
    """`x` is an argument of `consumer`, a collective on the context of that name."""
    tensor = value(x)
    is_small = statically_known_true(tensor.numel() * tensor.itemsize < pooling.LEAST_BYTES)
    if not is_small and _is_temporary(x) and _extend_inductor():
        consumer.replace_input_with(x, emit(consumer, torch.ops.symfuse.pooled.default, x, ctx))


def leaves_graph(node: Node) -> bool:
    return any(u.op == "output" or (is_op(u, *VIEWS) and leaves_graph(u)) for u in node.users)


def _is_temporary(x: Any) -> bool:
    """Whether only the collective needs it. What lives longer would fill the pool."""
    if x.op != "call_function" or len(x.users) > 1:
        return False
    return _is_temporary(x.args[0]) if is_op(x, *VIEWS) else True


@cache
def _extend_inductor() -> bool:
    try:
        line, _ = torch_private.AllocateLine, torch_private.CommBufferLayout
        own = torch_private.allocate_comm_buffer(line)
    except SymfuseError as error:
        logging.getLogger(__package__).warning("the pass leaves the pool unused: %s", error)
        return False

    def allocate(self: Any, code: Any) -> None:
        if self.node.get_output_spec().comm_buffer_type is _Kind.POOL:
            code.writeline(_allocation(self.wrapper, self.node))
        else:
            own(self, code)

    setattr(line, own.__name__, allocate)
    torch_private.register_lowering(torch.ops.symfuse.pooled.default, type_promotion_kind=None)(
        _lower
    )
    return True


def may_pool() -> bool:
    """Inductor's own CUDA graphs must know of all their memory."""
    return not torch_private.inductor_config.triton.cudagraphs


def _lower(x: Any, ctx: str) -> Any:
    config = torch_private.inductor_config
    writes_otherwise = config.cpp_wrapper or config.fx_wrapper or config.memory_planning
    if writes_otherwise or not may_pool():
        return x
    x.realize()
    buffer = torch_private.virtual.graph.try_get_buffer(x.get_name())
    layouts = torch_private.FlexibleLayout, torch_private.FixedLayout
    # An opaque op allocates its own result.
    if type(getattr(buffer, "layout", None)) in layouts and buffer.should_allocate():
        buffer.layout = torch_private.CommBufferLayout(buffer.layout, _Kind.POOL, ctx)
    return x


def _allocation(wrapper: Any, buffer: Any) -> str:
    """A line of the generated code. A small batch takes Inductor's usual, quick way."""
    name, usual = wrapper.make_buffer_allocation(buffer).split(" = ", 1)
    layout, tuple_of = buffer.get_output_spec(), wrapper.codegen_python_shape_tuple
    numel = wrapper.codegen_python_sizevar(
        torch_private.virtual.graph.get_allocation_storage_size(buffer)
    )
    arguments = f"{layout.group_name!r}, {numel}, {layout.dtype}, torch.device('{layout.device}')"
    pooled = (
        f"torch.ops.symfuse.pooled_empty.default({arguments})"
        f".as_strided({tuple_of(layout.size)}, {tuple_of(layout.stride)})"
    )
    least = pooling.LEAST_BYTES // layout.dtype.itemsize
    return f"{name} = {pooled} if ({numel}) >= {least} else {usual}"


@never_compiled
def _empty(name: str, numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    ctx = by_name.get(name)
    # Making a group's context is collective, and ranks may come here at different points.
    if ctx is None and name.startswith(GROUP_PREFIX):
        ctx = torch_private.resolve_group(name.removeprefix(GROUP_PREFIX)).ctx
    if ctx is None or ctx.device != device:
        return torch.empty(numel, dtype=dtype, device=device)
    return pooling.pooling(ctx).empty(numel, dtype)


_library = torch.library.Library("symfuse", "FRAGMENT")
_library.define("pooled(Tensor(a) x, str ctx) -> Tensor(a)")
_library.impl("pooled", lambda x, ctx: torch.ops.aten.alias(x), "CompositeExplicitAutograd")
_library.define("pooled_empty(str ctx, int numel, ScalarType dtype, Device device) -> Tensor")
_library.impl("pooled_empty", _empty, "CompositeExplicitAutograd")
