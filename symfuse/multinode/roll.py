"""The roll call: before each call, the ranks' nodes compare it over Gloo.

NCCL hangs or corrupts on calls that do not match, and Gloo may abort the process. So no payload
moves until every rank has answered the roll with the same call.
"""

import hashlib
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta

import numpy as np

from symfuse.multinode.network import Network, from_records
from symfuse.runtime.errors import MismatchError, PeerTimeoutError

# Bytes arrive in order, so the last field tells that a record is whole.
_ANSWER = np.dtype([("digest", "S16"), ("size", "i8"), ("text", "S487"), ("whole", "?")])
_GLANCE = timedelta(milliseconds=100)


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def call_roll(
    network: Network,
    call: str,
    sizes: Sequence[int] | int,
    timeout: float,
    is_overdue: Callable[[float], bool],
) -> list[int]:
    """Return once all ranks have come with the same `call`. Each tells each other one a size.

    `is_overdue` is asked now and then about a wait that began at that time, and may raise.
    """
    told, heard = np.zeros(network.size, _ANSWER), np.zeros(network.size, _ANSWER)
    told["digest"] = hashlib.blake2b(call.encode(), digest_size=16).digest()
    told["size"], told["text"], told["whole"] = sizes, call.encode(), True
    work = network.gloo.alltoall_base(from_records(heard), from_records(told), [], [])
    start = time.monotonic()
    while not work.is_completed():
        with suppress(RuntimeError):  # A short wait leaves room for Ctrl-C.
            work.wait(_GLANCE)
        if not work.is_completed() and is_overdue(start):
            absent = name_ranks(np.flatnonzero(~heard["whole"]).tolist() or network.peers)
            raise PeerTimeoutError(
                f"rank {network.rank} waited {timeout:g} s for {absent} in {call}"
            )
    if not heard["whole"].all():
        work.wait()  # It raises Gloo's error. One that comes after the last answer does not count.
    for other in np.flatnonzero(heard["digest"] != heard["digest"][0])[:1]:
        first, second = (heard["text"][rank].decode(errors="replace") for rank in (0, other))
        raise MismatchError(f"ranks disagree:\n  rank 0: {first}\n  rank {other}: {second}")
    return heard["size"].tolist()
