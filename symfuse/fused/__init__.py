"""Collectives fused with normalisation and quantisation."""
