"""The executor for groups that span nodes: symfuse's kernels in each, NCCL or Gloo between them."""
