"""From a process group to ranks that have mapped each other's memory."""
