"""Every operation of the table as a custom op: its schema, its fake, and any gradient."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from symfuse.api.context import Context, by_name
from symfuse.api.tracing import OPS, Op, trace
from symfuse.fused.matmul.gradients import BACKWARDS, Backward
from symfuse.integrations.backend.access import group_context
from symfuse.runtime import torch_private
from symfuse.runtime.arch import arch_of
from symfuse.runtime.calls import Buffer, Group, Output, Request
from symfuse.runtime.calls.alone import executor_on, run_alone
from symfuse.runtime.calls.key import tensors_in
from symfuse.runtime.calls.planning import make_request
from symfuse.runtime.errors import SymfuseError
from symfuse.runtime.torch_private import never_compiled

GROUP_PREFIX = "group "
"""Before a process group's name, it names that group's context, which may not exist yet."""

_library = torch.library.Library("symfuse", "DEF")
_unordered: dict[str, SymfuseError] = {}
"""The ops that this PyTorch cannot keep in order. They run, but must not be traced."""


def context(name: str) -> Context:
    if (ctx := by_name.get(name)) is not None:
        return ctx
    if name.startswith(GROUP_PREFIX):
        return group_context(torch_private.resolve_group(name.removeprefix(GROUP_PREFIX)))
    raise SymfuseError(
        f"no context has the name {name!r}: a compiled graph does not keep one alive, "
        "so hold on to the context while you use the graph"
    )


@never_compiled
def _execute(op: Op, name: str, *arguments: Any) -> list[Tensor] | None:
    if not op.kind.is_collective:
        return run_alone(op.kind, flat=True, **op.decode(arguments))
    return context(name)._executor.run(op.kind, op.decode(arguments), flat=True) or None


def _fake(op: Op, name: str, *arguments: Any) -> list[Tensor] | None:
    if op.name in _unordered:
        raise _unordered[op.name]
    if op.kind.is_collective and torch_private.is_inductor_loaded():
        lower_as_collective(getattr(torch.ops.symfuse, op.name).default)  # Inductor comes next.
    decoded, tensors = op.decode(arguments, fake=True), tensors_in(arguments)
    if name.startswith(GROUP_PREFIX):  # Making its context would be collective.
        ranks, device = (
            torch_private.resolve_group(name.removeprefix(GROUP_PREFIX)),
            decoded["x"].device,
        )
        group = Group.on_one_node(name, ranks.rank(), ranks.size(), device, arch_of(device))
    else:
        executor = context(name)._executor if name else executor_on(arguments[0].device)
        group = executor.group
        wanted = torch.is_grad_enabled() and any(t.requires_grad for t in tensors.values())
        if wanted and not op.kind.differentiable:
            executor.warn_of_lost_gradient(op.kind.name)
    buffers = {key: Buffer.unplaced(t.shape, t.dtype, t.device) for key, t in tensors.items()}
    outputs = make_request(op.kind, group, decoded, buffers, 0).outputs()
    return [_fake_output(output, group.device) for output in outputs] or None


def _fake_output(output: Output, device: torch.device) -> Tensor:
    if output.strides is None:
        return torch.empty(output.shape, dtype=output.dtype, device=device)
    return torch.empty_strided(output.shape, output.strides, dtype=output.dtype, device=device)


@cache
def lower_as_collective(overload: object) -> None:
    """Inductor moves ops with effects past each other to save memory, and differently on ranks
    whose shapes differ. It keeps collectives in order, torch.distributed's own among them.
    """

    @torch_private.register_lowering(overload, type_promotion_kind=None)
    def lower(*args: Any, **kwargs: Any) -> Any:
        results = torch_private.CollectiveKernel.create(overload, *args, **kwargs)
        return torch_private.tree_map_only(
            torch_private.IRNode, torch_private.TensorBox.create, results
        )


def _register_gradient(op: Op, backward: Backward) -> None:
    def save(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
        """`ctx` is autograd's."""
        ctx.owner = context(inputs[0])
        request = op.kind(group=ctx.owner._executor.group, **op.decode(inputs[1:]))
        backward.keep(ctx, request, output)

    def run_backward(ctx: Any, gradients: list[Tensor | None]) -> Any:
        def run(kind: type[Request], **arguments: Any) -> Any:
            return trace(kind, ctx.owner._executor.group, **arguments)

        by_field = backward.run(run, ctx.saved_tensors, ctx.facts, gradients)
        return None, *(by_field.get(name) for name, codec in op.fields for _ in codec.schema)

    torch.library.register_autograd(
        f"symfuse::{op.name}", run_backward, setup_context=save, lib=_library
    )


def _keep_in_order(op: Op) -> None:
    """So that it is never dropped, merged or moved past another one."""
    try:
        torch_private.register_effect(_library)(f"symfuse::{op.name}", torch_private.ORDERED)
    except SymfuseError as error:
        _unordered[op.name] = error


def _define(op: Op) -> None:
    _library.define(op.schema())
    _library.impl(op.name, partial(_execute, op), "CompositeExplicitAutograd")
    torch.library.register_fake(f"symfuse::{op.name}", partial(_fake, op), lib=_library)
    if op.kind.differentiable:
        _register_gradient(op, BACKWARDS[op.kind])
    else:
        _library.impl(op.name, torch.library.fallthrough_kernel, "Autograd")
    if op.kind.is_collective:
        _keep_in_order(op)


def define_all() -> None:
    for op in OPS.values():
        _define(op)
