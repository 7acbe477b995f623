"""What `test_fences.py` is built from. See docs/evidence.md."""
