"""From a call's arguments to its plan: the checks and the outputs that all operations share."""

from collections.abc import Callable, Iterator, Mapping
from itertools import combinations
from typing import Any

from symfuse.runtime.calls.checks import check_tensor, check_writable
from symfuse.runtime.calls.group import Group
from symfuse.runtime.calls.key import tensors_in, with_buffers
from symfuse.runtime.calls.planner import Planner
from symfuse.runtime.calls.request import SCALARS, Out, Output, Request, takes_tensors
from symfuse.runtime.calls.steps import Plan
from symfuse.runtime.launch.buffers import Buffer


def make_request(
    kind: type[Request],
    group: Group,
    arguments: Mapping[str, Any],
    buffers: Mapping[int, Buffer],
    now: int,
) -> Request:
    """`buffers` are by their tensors' `id`. An option that is given as a tensor stays one."""
    held = {field.name for field in kind.arguments() if takes_tensors(field.type)}
    seen = {name: with_buffers(arguments[name], buffers, now) for name in held & arguments.keys()}
    seen |= {name: tuple(it) for name, it in arguments.items() if isinstance(it, Iterator)}
    return kind(group=group, **{**arguments, **seen})


def reads_values(request: Request) -> bool:
    """Whether an option, such as a list of sizes, is in a tensor, whose contents no key has."""
    return any(tensors_in(getattr(request, field.name)) for field in request.arguments())


def make_plan(
    request: Request, plan: Planner, add_steps: Callable[[Request, Planner, list[Buffer]], None]
) -> Plan:
    """`add_steps` is the executor's."""
    for field in request.arguments():
        _check_type(field.name, field.type, getattr(request, field.name), request.group)
    request.check()
    plan.terms = request.terms()
    outputs = request.outputs()
    targets = [_target(plan, output) for output in outputs]
    buffers = [_buffer(plan, *pair) for pair in zip(outputs, targets, strict=True)]
    if any(first.overlaps(second) for first, second in combinations(buffers, 2)):
        raise ValueError("two outputs share memory: give each a tensor of its own")
    add_steps(request, plan, buffers)
    for output, target, buffer in zip(outputs, targets, buffers, strict=True):
        plan.copy(target.to_front(output.dim), buffer)
    return plan.finish(targets, request.result(targets, plan))


def _check_type(name: str, annotation: Any, value: Any, group: Group) -> None:
    if annotation is Buffer or (annotation in (Buffer | None, Out) and value is not None):
        check_tensor(name, value, group.device)
    elif annotation in SCALARS:
        try:
            SCALARS[annotation](value)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            article = "an" if annotation is int else "a"
            raise TypeError(
                f"{name} must be {article} {annotation.__name__}, got {value!r}"
            ) from None


def _target(plan: Planner, output: Output) -> Buffer:
    """The tensor that the caller gets."""
    name, given, shape, dtype, *_ = output
    if given is None:
        return plan.empty(shape, dtype, output.strides)
    check_tensor(name, given, plan.group.device, dtypes=[dtype], shape=shape)
    check_writable(name, given)
    return given


def _buffer(plan: Planner, output: Output, target: Buffer) -> Buffer:
    """The tensor that kernels write: the target wherever that is safe."""
    buffer = target.to_front(output.dim)
    # Kernels read a copy of an input that is not dense.
    reads = (read for read in output.reads if read is not None and read.is_dense())
    clashes = any(buffer.overlaps(read) and not buffer.coincides(read) for read in reads)
    if buffer.is_dense(output.strides) and not clashes:
        return buffer
    return plan.empty(buffer.shape, buffer.dtype, output.strides)
