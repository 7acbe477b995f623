"""Starting ranks, and finding out inside a rank who started it."""

from symfuse.launchers.startup import init

__all__ = ["init"]
