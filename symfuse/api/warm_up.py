"""Compiling ahead of serving.

The number of rows is no compile-time constant. It does pick the algorithm and the tile, so an
operation has a few kernels, each of which serves a range of row counts.
"""

from collections.abc import Callable, Iterator

from symfuse.api.context import Context

_STEPS_PER_DOUBLING = 16
_PACKET_ROWS = 64  # The most. The algorithm that follows packets may serve a single count.


def warm_up(step: Callable[[int], object], ctx: Context, *, max_rows: int) -> None:
    """Load the kernels that serving will need, so that no request waits for a compilation.

    Collective. The first call that needs a kernel compiles it, or loads it from Triton's cache. The
    number of rows picks the algorithm and the tile, so an operation has a few kernels. This calls
    `step(rows)` from `max_rows` down, in steps of at most a sixteenth, and for every count up to
    65. Then it synchronises.

    Args:
        step: A function of the number of rows. It should make the calls that serving will, with the
            same dtypes and options, and with the same tensors on the heap.
        ctx: The context that `step` uses.
        max_rows: The most rows that serving will bring.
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
        rows += 1 if rows <= _PACKET_ROWS else rows // _STEPS_PER_DOUBLING
    yield most
