"""Memory, synchronisation and kernel launches. Knows the target, and no operation."""
