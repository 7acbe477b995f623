"""The GEMMs on either side of a sequence-parallel block. See docs/matmul.md."""
