"""Showing a call to dispatch modes, such as `CommDebugMode`, as the c10d op that they know."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from symfuse.integrations.backend.work import Work
from symfuse.runtime import torch_private


def through_modes(dispatch: Callable[[], dist.Work], serve: Callable[[], dist.Work]) -> dist.Work:
    """`dispatch` makes the call on a plain group. Once all modes have seen it, `serve` runs it."""
    served: list[dist.Work] = []

    class Innermost(torch_private.TorchDispatchMode):  # type: ignore[misc]
        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if op.namespace != "c10d":
                return op(*args, **kwargs or {})
            served.append(serve())
            # An op returns its work, and some return their first argument before that.
            work = Work([]).boxed()
            return (args[0], work) if len(torch_private.schema(op).returns) > 1 else work

    with torch_private.beneath_modes(Innermost()):
        work = dispatch()
    return served[0] if served else work
