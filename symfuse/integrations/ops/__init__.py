"""Every operation as a custom op in `torch.ops.symfuse`, which is what `torch.compile` sees.

An operation has three parts, side by side: the op, which calls the public function; its fake, which
gives the results' shapes; and a stand-in that Dynamo traces in place of the public function.
"""

from symfuse.integrations.ops import collectives, experts, fused, matmul

__all__ = ["collectives", "experts", "fused", "matmul"]
