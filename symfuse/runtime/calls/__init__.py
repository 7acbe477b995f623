"""The way of every call: its key, its request, its plan, and the executor that runs that."""
