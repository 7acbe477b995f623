"""A limit on steps that cannot be interrupted, such as a peer's kernel that waits for ever."""

import contextlib
import faulthandler
import os
import sys
import threading
from collections.abc import Callable, Iterator

_GRACE = 5.0


@contextlib.contextmanager
def deadline(seconds: float, last_words: Callable[[], None] | None) -> Iterator[None]:
    """End the process if the block outlasts `seconds`, after calling `last_words`.

    A rank with none waits longer, because the launcher kills all ranks when the first one ends.
    """

    def expire() -> None:
        try:
            if last_words:
                last_words()
        finally:
            os._exit(1)

    timer = threading.Timer(seconds if last_words else seconds + _GRACE, expire)
    timer.daemon = True
    timer.start()
    # This one fires even if the stuck call holds the GIL.
    faulthandler.dump_traceback_later(seconds + 2 * _GRACE, exit=True, file=sys.__stderr__ or 2)
    try:
        yield
    finally:
        timer.cancel()
        faulthandler.cancel_dump_traceback_later()
