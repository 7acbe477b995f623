"""Barrier."""

from symfuse.runtime.context import Context, meet, start_call
from symfuse.runtime.repeat import repeatable
from symfuse.runtime.spanning import may_span


@repeatable
@may_span
def barrier(ctx: Context) -> None:
    """Hold this stream until every rank's stream has come this far. The host does not wait."""
    with start_call(ctx, "barrier") as call:
        meet(call)
        call.record("direct", 0)
