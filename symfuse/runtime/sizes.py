"""Integer arithmetic on sizes."""

import re

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])i?)?b?\s*", re.IGNORECASE)


def ceil_div(count: int, divisor: int) -> int:
    return -(-count // divisor)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def next_power_of_2(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def shard_range(rows: int, world_size: int, rank: int) -> tuple[int, int]:
    """Return the rows `(start, stop)` that a rank owns when the ranks divide `rows`.

    Each rank gets `ceil(rows / world_size)` of them while they last, so late ranks may get none.
    Every operation divides rows this way unless it is given `sizes`.

    Args:
        rows: The number of rows over all ranks.
        world_size: The number of ranks.
        rank: The rank, from 0 to `world_size - 1`.
    """
    if rows < 0 or not 0 <= rank < world_size:
        raise ValueError(
            "shard_range needs rows >= 0 and 0 <= rank < world_size, "
            f"got rows={rows}, world_size={world_size}, rank={rank}"
        )
    each = ceil_div(rows, world_size)
    return min(rank * each, rows), min((rank + 1) * each, rows)


def parse_size(size: int | str) -> int:
    """Bytes in `4096`, `"8K"`, `"1g"` or `"256MiB"`. Every unit is a power of 1024."""
    if isinstance(size, bool) or not isinstance(size, int | str):
        raise TypeError(f"a size is an int or a string such as '256MiB', got {size!r}")
    match = _SIZE.fullmatch(str(size))
    if match is None:
        raise ValueError(f"cannot read {size!r} as a size: use bytes, or a form such as '256MiB'")
    number, unit = match.groups()
    return int(float(number) * (1 << 10 * " kmgt".index((unit or " ").lower())))


def format_size(nbytes: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if nbytes >> shift:
            return f"{nbytes / (1 << shift):.4g}{unit}"
    return f"{nbytes}B"
