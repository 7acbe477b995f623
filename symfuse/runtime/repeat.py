"""Repeating a call without planning it again.

Checking and planning take the host many times as long as a small kernel runs. Both depend only on
the call's *form*: its options, and its tensors' shapes, strides, types, alignment, overlaps and
places in the heap. So the steps of a form's first call are kept, and later calls only put their
own tensors in.

That is done only if the steps touch all of the call's tensors, and no others but a borrowed
workspace. A call that copies through a temporary fails that test, and is planned every time.
"""

import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch

from symfuse.runtime.call import Call, Calls
from symfuse.runtime.context import Context
from symfuse.runtime.device.link import Frame
from symfuse.runtime.launch.parameters import extent
from symfuse.runtime.tape import TAPE, Launch, Tape, TorchCall

_P = ParamSpec("_P")
_R = TypeVar("_R")
_Maker = Callable[[list[torch.Tensor]], Any]

_MOST_FORMS = 1024
_SIGNATURE = Frame._fields.index("signature")
_TENSORS = (torch.Tensor, torch.nn.Parameter)
_PLAIN = frozenset({type(None), str, bool, int, float, torch.dtype})


class _UnrepeatableError(Exception):
    pass


class _Kernel(NamedTuple):
    launch: Launch
    places: list[tuple[int, int]]
    """Those of its words that change, each with the tensor that goes there."""


class _Function(NamedTuple):
    function: Callable[..., object]
    operands: list[_Maker]


class _Script(NamedTuple):
    record: tuple[str, str, int]
    borrows: bool
    allocations: list[tuple[torch.Size, tuple[int, ...], torch.dtype]]
    """Tensors are numbered: the arguments, then these."""
    steps: list[_Kernel | _Function]
    result: _Maker


def repeatable(operation: Callable[_P, _R]) -> Callable[_P, _R]:
    """For an operation that takes a `ctx`, and whose work on the device is all on its tape."""
    position = list(inspect.signature(operation).parameters).index("ctx")

    @functools.wraps(operation)
    def call(*args: _P.args, **options: _P.kwargs) -> _R:
        ctx = args[position] if len(args) > position else options.get("ctx")
        if type(ctx) is not Context or (calls := ctx._calls) is None:
            return operation(*args, **options)
        if torch._C._len_torch_dispatch_stack():  # Checkpointing must see the same ops each time.
            return operation(*args, **options)
        found: dict[int, torch.Tensor] = {}
        try:
            terms = _describe((*args, *options.values()), found)
            tensors = [*found.values()]
            starts = [tensor.data_ptr() for tensor in tensors]
            form = (operation, tuple(options), terms, _placement(calls, tensors, starts))
        except (_UnrepeatableError, RuntimeError, TypeError):  # A sparse tensor has no address.
            return operation(*args, **options)
        script = calls.scripts.get(form)
        if script and calls.streams.on_current_device():
            return _perform(script, calls, tensors, starts)

        token = TAPE.set(tape := Tape())
        try:
            result = operation(*args, **options)
        finally:
            TAPE.reset(token)
        if script is None:
            if len(calls.scripts) >= _MOST_FORMS:
                calls.scripts.clear()
            try:
                calls.scripts[form] = _transcribe(tape, tensors, result)
            except _UnrepeatableError:
                calls.scripts[form] = ()
        return result

    return call


def _describe(values: Any, tensors: dict[int, torch.Tensor]) -> Hashable:
    """All that matters of the arguments but their addresses. It collects their tensors by `id`."""
    terms: list[object] = []
    for value in values:
        kind = type(value)
        if kind in _PLAIN:
            terms += kind, value  # 1, 1.0 and True are equal, but not equally valid.
        elif id(value) in tensors:
            terms.append([*tensors].index(id(value)))
        elif kind in _TENSORS:
            tensors[id(value)] = value
            terms += value.shape, value.stride(), value.dtype, value.device
            terms += value.is_conj(), value.is_neg()
            terms.append(value.requires_grad and torch.is_grad_enabled())
        elif kind is Context:
            terms.append(kind)
        elif kind is tuple or kind is list:
            terms += kind, _describe(value, tensors)
        elif dataclasses.is_dataclass(kind):
            terms += kind, _describe(vars(value).values(), tensors)
        else:
            raise _UnrepeatableError
    return tuple(terms)


def _placement(calls: Calls, tensors: list[torch.Tensor], starts: list[int]) -> Hashable:
    """Each tensor's place in the heap or else its alignment, and how any of them overlap."""
    heap = calls.comm.heap.addresses
    terms: list[object] = [start if start in heap else start & 15 for start in starts]
    if len(starts) > 1:
        first = reach = 0
        for i in sorted(range(len(starts)), key=starts.__getitem__):
            if starts[i] < reach or not starts[i]:  # Empty tensors all lie at zero.
                terms += first, i, starts[i] and starts[i] - starts[first]
            else:
                first = i
            reach = max(reach, starts[i] + extent(tensors[i]))
    return tuple(terms)


def _transcribe(tape: Tape, arguments: list[torch.Tensor], result: object) -> _Script:
    tensors = arguments + tape.scratch
    maker = _maker_of(result, tensors)
    numbers = {tensor.data_ptr(): i for i, tensor in enumerate(tensors)}
    touched = {at for step in tape.steps for at in _addresses(step) if at not in tape.borrowed}
    touched.update(tensor.data_ptr() for tensor in tape.unread)
    fresh = tensors[len(arguments) :]
    if (
        not (tape.complete and tape.record)
        or touched - {0} != numbers.keys() - {0}  # An empty tensor lies at zero.
        or any(t.untyped_storage().nbytes() != t.nbytes for t in fresh)
    ):
        raise _UnrepeatableError

    def operand(view: torch.Tensor) -> _Maker:
        if view.data_ptr() in tape.borrowed:
            return _fixed(view)
        if not view.numel():
            raise _UnrepeatableError
        number = numbers[view.data_ptr()]
        return _reshaped(number, tensors[number], view)

    def rewrite(step: Launch | TorchCall) -> _Kernel | _Function:
        if isinstance(step, TorchCall):
            return _Function(step.function, [*map(operand, step.tensors)])
        places = zip(step.addresses, _addresses(step), strict=True)
        return _Kernel(step, [(place, numbers[at]) for place, at in places if at and at in numbers])

    allocations = [(t.shape, t.stride(), t.dtype) for t in fresh]
    steps = [*map(rewrite, tape.steps)]
    return _Script(tape.record, bool(tape.borrowed), allocations, steps, maker)


def _addresses(step: Launch | TorchCall) -> list[int]:
    if isinstance(step, TorchCall):
        return [tensor.data_ptr() for tensor in step.tensors]
    return [step.words[place] for place in step.addresses]


def _maker_of(result: Any, tensors: list[torch.Tensor]) -> _Maker:
    """A function that builds such a result from the numbered tensors. It numbers the new ones."""
    if result is None:
        return lambda _: None
    if isinstance(result, torch.Tensor):
        for number, tensor in enumerate(tensors):
            if tensor is result:
                return operator.itemgetter(number)
        for number, tensor in enumerate(tensors):
            if tensor.nbytes and tensor.untyped_storage() is result.untyped_storage():
                return _scale_view(number, tensor, result)
        tensors.append(result)
        return operator.itemgetter(len(tensors) - 1)
    kind = type(result)
    if kind is tuple:
        makers = [_maker_of(part, tensors) for part in result]
        return lambda tensors: tuple([make(tensors) for make in makers])
    makers = [_maker_of(getattr(result, f.name), tensors) for f in dataclasses.fields(result)]
    return lambda tensors: kind(*[make(tensors) for make in makers])


def _fixed(view: torch.Tensor) -> _Maker:
    with torch.inference_mode(False):  # A later call may write to it outside that mode.
        place = view.untyped_storage(), view.storage_offset(), view.shape, view.stride()
        fixed = torch.empty(0, dtype=view.dtype, device=view.device).set_(*place)
    return lambda _: fixed


def _reshaped(number: int, tensor: torch.Tensor, view: torch.Tensor) -> _Maker:
    """`view` starts where `tensor` does, and must be all of it."""
    if len({(t.dtype, extent(t), t.is_conj(), t.is_neg()) for t in (tensor, view)}) > 1:
        raise _UnrepeatableError
    shape, strides = view.shape, view.stride()
    return lambda tensors: tensors[number].detach().as_strided(shape, strides)


def _scale_view(number: int, tensor: torch.Tensor, view: torch.Tensor) -> _Maker:
    """A static scale is returned in the shape `[1]`, whichever it was given in."""
    if view.shape != (1,) or tensor.numel() != 1 or tensor.data_ptr() != view.data_ptr():
        raise _UnrepeatableError
    return lambda tensors: tensors[number].view(1)


def _perform(script: _Script, calls: Calls, tensors: list[torch.Tensor], starts: list[int]) -> Any:
    comm, (operation, path, nbytes) = calls.comm, script.record
    with Call(calls, operation) as call:
        for shape, strides, dtype in script.allocations:
            tensors.append(torch.empty_strided(shape, strides, dtype=dtype, device=comm.device))
            starts.append(tensors[-1].data_ptr())
        stream = calls.streams.follow()
        if script.borrows:
            call.borrow_workspace()
        for step in script.steps:
            if isinstance(step, _Function):
                step.function(*[make(tensors) for make in step.operands])
                continue
            launch, places = step
            words = launch.words
            for place, number in places:
                words[place] = starts[number]
            if launch.description:
                words[_SIGNATURE] = comm.status.sign(calls.count, launch.description)
            launch.queue(stream)
            call.launched |= launch.description is not None
        call.record(path, nbytes)
    return script.result(tensors)
