"""Defining the ops, and finding a context by its name."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._library.effects import EffectType
from torch.distributed.distributed_c10d import _resolve_process_group

from symfuse.integrations.backend.access import group_context
from symfuse.integrations.eager import never_compiled
from symfuse.runtime.context import Context, by_name
from symfuse.runtime.errors import SymfuseError

_F = TypeVar("_F", bound=Callable[..., Any])

GROUP_PREFIX = "group "
"""Before a process group's name, it names that group's context, which may not exist yet."""

ops: Any = torch.ops.symfuse
_library = torch.library.Library("symfuse", "DEF")


def context(name: str) -> Context:
    if (ctx := by_name.get(name)) is not None:
        return ctx
    if name.startswith(GROUP_PREFIX):
        return group_context(_resolve_process_group(name.removeprefix(GROUP_PREFIX)))  # type: ignore[arg-type]
    raise SymfuseError(
        f"no context has the name {name!r}: a compiled graph does not keep one alive"
    )


def _with_lowering(name: str, fake: Callable[..., Any]) -> Callable[..., Any]:
    """Inductor runs an op's fake before it lowers the op: that is when to tell it how."""

    def run(*args: Any) -> Any:
        if "torch._inductor.lowering" in sys.modules:
            from symfuse.integrations.ops.lowering import lower_as_collective

            lower_as_collective(getattr(ops, name).default)
        return fake(*args)

    return run


def define(fake: Callable[..., Any], gradient: tuple[Any, Any] | None = None) -> Callable[[_F], _F]:
    """Make a function the op of its name, less the underscore. Its annotations are the schema.

    An op that takes a context is ordered: it is never dropped, merged or moved past another one.
    PyTorch orders only ops that mutate nothing, so none has `out`. `gradient` is what autograd
    calls after the op and for its backward pass.
    """

    def register(function: _F) -> _F:
        name = function.__name__.removeprefix("_")
        _library.define(name + torch.library.infer_schema(function, mutates_args=()))
        _library.impl(name, never_compiled(function), "CompositeExplicitAutograd")
        if gradient is None:
            _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        else:
            after, backward = gradient
            torch.library.register_autograd(
                f"symfuse::{name}", backward, setup_context=after, lib=_library
            )
        ordered = "ctx" in function.__annotations__
        torch.library.register_fake(
            f"symfuse::{name}", _with_lowering(name, fake) if ordered else fake, lib=_library
        )
        if ordered:
            _library._register_effectful_op(f"symfuse::{name}", EffectType.ORDERED)
        return function

    return register


def stands_in_for(public: Callable[..., Any]) -> Callable[[_F], _F]:
    """Have Dynamo trace a function in place of `public`. Eager calls pay nothing for it."""

    def register(function: _F) -> _F:
        never_compiled(public)._torchdynamo_inline = function  # type: ignore[attr-defined]
        return function

    return register


def detached(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.detach()


def deliver(result: Tensor, out: Tensor | None, name: str = "out") -> Tensor:
    """`result`, in `out` if there is one. `copy_` alone would broadcast and convert."""
    if out is None:
        return result
    if out.dtype != result.dtype:
        raise TypeError(f"{name} has dtype {out.dtype}, not {result.dtype}")
    if out.shape != result.shape:
        raise ValueError(f"{name} must have the shape of the result")
    out.detach().copy_(result)
    return out


def shard_length(rows: int, world_size: int, rank: int) -> int:
    """That of `shard_range`, with no branch on a symbolic number of rows."""
    each = (rows + world_size - 1) // world_size
    return torch.sym_min((rank + 1) * each, rows) - torch.sym_min(rank * each, rows)


def own_rows(rows: int, ctx: Context) -> int:
    return shard_length(rows, ctx.world_size, ctx.rank)
