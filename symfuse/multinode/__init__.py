"""Groups that span nodes: symfuse's kernels within each node, and NCCL or Gloo between them.

Importing the modules below gives each public operation its form for such a group.
"""

from symfuse.multinode import collectives, experts, fused, matmul

__all__ = ["collectives", "experts", "fused", "matmul"]
