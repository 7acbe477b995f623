"""Every operation as a custom op in `torch.ops.symfuse`, which is what `torch.compile` sees.

An operation has three parts, side by side: the op, which calls the public function; its fake, which
gives the results' shapes; and a stand-in that Dynamo traces in place of the public function.
Dynamo binds arguments by the stand-in's own signature, so a test keeps the two alike.
"""

from symfuse.integrations.ops import collectives, experts, matmul, norms, quantize

__all__ = ["collectives", "experts", "matmul", "norms", "quantize"]
