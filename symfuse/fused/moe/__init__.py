"""Mixture of experts: shared experts, expert parallelism, and the layer around them."""
