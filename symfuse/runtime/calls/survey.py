"""Planning that only lists the kernels of a call, so that they can be compiled ahead of it."""

from array import array
from collections.abc import Callable, Hashable
from functools import cached_property, partial
from typing import Any, NamedTuple

from symfuse.runtime.calls.planner import Planner
from symfuse.runtime.launch import kernels
from symfuse.runtime.launch.parameters import Places, flatten


class Variant(NamedTuple):
    compile: Callable[[], object]
    """Into Triton's cache. It does not touch the GPU."""
    load: Callable[[], object]
    """Onto the current device, compiled if need be."""


class Survey(Planner):
    @cached_property
    def variants(self) -> dict[Hashable, Variant]:
        return {}

    def _bind(
        self, kernel: Any, programs: int, args: Any, constants: Any, threads: int
    ) -> kernels.Bound:
        words: list[int] = []
        places: Places = []
        key = kernel.fn, threads, flatten(args, words, places), *constants.items()
        target: Any = {"device": self.group.device, "arch": self.arch, "threads": threads}
        self.variants[key] = Variant(
            compile=partial(kernels.build, kernel, args, constants, self.arch, threads),
            load=partial(kernels.bind, kernel, programs, args, constants, **target),
        )
        return kernels.Bound(lambda stream: None, array("q", words), places)
