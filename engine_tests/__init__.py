"""Whole serving engines, with and without symfuse. `scripts/test-engines` runs them."""
