"""The calls that the soak makes. They are the same on every device."""

from typing import NamedTuple

from symfuse.bench.options import FLAWS


class Variant(NamedTuple):
    operation: str
    algorithm: str
    """Or "pool", for tensors that ranks place as they please. Or one of `FLAWS`."""
    weight: float
    """How often it is drawn."""
    sizes: tuple[int, ...]
    """Rows; of a rank's shard, if the operation has shards. Each is rarer than the one before."""

    @property
    def on_heap(self) -> bool:
        return self.algorithm in ("direct", "pool", *FLAWS)


# Small calls are the most common, because the races lie where one call meets the next.
# The largest take several rounds through the staging buffers.
_WHOLE, _SHARDS = (1, 5, 33, 850), (1, 2, 5, 70)
VARIANTS = (
    Variant("all_reduce", "packets", 28, (1, 2, 3)),
    Variant("all_reduce", "relayed", 5, (1, 3, 8)),
    Variant("all_reduce", "direct", 2, _WHOLE),
    Variant("all_reduce", "streamed", 3, _WHOLE),
    Variant("reduce_scatter", "packets", 8, (1, 2)),
    Variant("reduce_scatter", "direct", 1, _SHARDS),
    Variant("reduce_scatter", "streamed", 3, _SHARDS),
    Variant("all_gather", "packets", 8, (1, 2)),
    Variant("all_gather", "direct", 1, _SHARDS),
    Variant("all_gather", "streamed", 3, _SHARDS),
    Variant("all_to_all", "packets", 5, (1, 2)),
    Variant("all_to_all", "direct", 1, _SHARDS),
    Variant("all_to_all", "streamed", 2, _SHARDS),
    Variant("broadcast", "packets", 10, (1, 2, 3)),
    Variant("broadcast", "direct", 1, _WHOLE),
    Variant("broadcast", "streamed", 1, _WHOLE),
    Variant("all_reduce_rmsnorm", "packets", 10, (1, 2)),
    Variant("all_reduce_rmsnorm", "direct", 0.5, _WHOLE),
    Variant("all_reduce_rmsnorm", "streamed", 1, _WHOLE),
    Variant("reduce_scatter_rmsnorm", "packets", 4, (1, 2)),
    Variant("reduce_scatter_rmsnorm", "direct", 1, _SHARDS),
    Variant("reduce_scatter_rmsnorm", "streamed", 2, _SHARDS),
    Variant("all_reduce_rmsnorm", "relayed", 4, (1, 3, 8)),
    Variant("all_reduce", "pool", 2, _WHOLE),
    Variant("reduce_scatter", "pool", 2, _SHARDS),
    Variant("all_gather", "pool", 2, _SHARDS),
    Variant("all_to_all", "pool", 1, _SHARDS),
    Variant("broadcast", "pool", 1, _WHOLE),
    Variant("all_reduce_rmsnorm", "pool", 1, _WHOLE),
    Variant("reduce_scatter_rmsnorm", "pool", 1, _SHARDS),
    Variant("all_reduce", "one_shot", 2, _WHOLE[:-1]),
    Variant("all_reduce_rmsnorm", "one_shot", 1, _WHOLE[:-1]),
)


def broken_variant(flaw: str) -> Variant:
    return Variant("all_reduce", flaw, 10, (33, 1, 5))
