"""Calls that take no context, and so meet no peer."""

import threading
from typing import Any

import torch
from torch import Tensor

from symfuse.runtime import process
from symfuse.runtime.arch import arch_of
from symfuse.runtime.calls.executor import Executor
from symfuse.runtime.calls.group import Group
from symfuse.runtime.calls.request import Request


class _Executors(threading.local):
    """Each thread has its own, so that such calls may overlap."""

    def __init__(self) -> None:
        self.by_device: dict[tuple[int, torch.device], Executor] = {}


_executors = _Executors()


def executor_on(device: torch.device) -> Executor:
    if (executor := _executors.by_device.get(key := (process.pid, device))) is None:
        group = Group.on_one_node("", 0, 1, device, arch_of(device))
        executor = _executors.by_device[key] = Executor(group)
    return executor


def run_alone(kind: type[Request], flat: bool = False, **arguments: Any) -> Any:
    """On the device of the first argument."""
    first = next(iter(arguments.values()))
    on_device = isinstance(first, Tensor) and not first.is_meta  # Or else the call refuses it.
    return executor_on(first.device if on_device else torch.device("cpu")).run(
        kind, arguments, "", flat
    )
