"""The device-side primitives, which own all synchronisation state. See docs/kernels.md."""
