"""This process's id, at no cost to a call. A forked child must not use inherited contexts."""

import os

pid = os.getpid()


def _renew() -> None:
    global pid
    pid = os.getpid()


os.register_at_fork(after_in_child=_renew)
