"""Quantisation formats: their table, their arithmetic, and the layouts of their scales."""
