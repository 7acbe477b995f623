"""Compiling Triton kernels, and queueing them on a stream."""
