"""Compiling ahead of serving.

The number of rows is no compile-time constant. It does pick the algorithm and the tile, so an
operation has a few kernels, each of which serves a range of row counts.
"""

from collections.abc import Callable, Iterator

from symfuse.api.context import Context

_STEPS_PER_DOUBLING = 16


def warm_up(step: Callable[[int], object], ctx: Context, *, max_rows: int) -> None:
    """Call `step(rows)` for enough row counts to load every kernel that up to `max_rows` need.

    Collective. `step` should make the calls that serving will, on tensors of the same kinds.
    """
    if not callable(step):
        raise TypeError(f"step must be a function of the number of rows, got {type(step).__name__}")
    if not isinstance(ctx, Context):
        raise TypeError(f"warm_up needs a symfuse.Context, got {type(ctx).__name__}")
    if type(max_rows) is not int or max_rows < 1:
        raise ValueError(f"max_rows must be a positive integer, got {max_rows!r}")
    # The largest first: PyTorch's allocator then serves the others from the same blocks.
    for rows in sorted(row_counts(max_rows), reverse=True):
        step(rows)
    ctx.synchronize()


def row_counts(most: int) -> Iterator[int]:
    rows = 1
    while rows < most:
        yield rows
        rows += max(rows // _STEPS_PER_DOUBLING, 1)
    yield most
