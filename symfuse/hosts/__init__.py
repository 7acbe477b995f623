"""Groups that span hosts: symfuse's kernels within each host, and NCCL or Gloo between them.

Importing the modules below gives each public operation its form for such a group.
"""

from symfuse.hosts import collectives, experts, fused, matmul

__all__ = ["collectives", "experts", "fused", "matmul"]
