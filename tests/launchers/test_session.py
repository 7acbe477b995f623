"""Ranks agree on an unused part of a store, whatever earlier ones have left in it."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from symfuse import PeerTimeoutError
from symfuse.launchers.session import open_session

pytestmark = pytest.mark.tooling


def join(store, size, late=None):
    def attend(rank):
        time.sleep(0.05 * (rank == late))
        return open_session(store, rank, size, 20).add("arrivals", 1)

    with ThreadPoolExecutor(size) as pool:
        assert sorted(pool.map(attend, range(size))) == list(range(1, size + 1))


@pytest.mark.parametrize("late", [0, 2])
def test_sessions_in_a_row_share_nothing(late):
    store = dist.HashStore()
    for size in (3, 3, 1, 2, 3):
        join(store, size, late)


@pytest.mark.parametrize("late", [0, 1])
@pytest.mark.parametrize("alone", [0, 1])
def test_an_attempt_that_a_rank_missed_does_no_harm(alone, late):
    store = dist.HashStore()
    with pytest.raises(PeerTimeoutError, match=rf"ranks \[{1 - alone}\]"):
        open_session(store, alone, 2, 0.01)
    join(store, 2, late)


def test_a_session_whose_rank_0_was_killed_is_passed_over():
    store = dist.HashStore()
    dist.PrefixStore("symfuse/sessions of 2", store).add("latest", 1)
    join(store, 2, late=0)


def test_every_rank_names_the_absent():
    store = dist.HashStore()
    with ThreadPoolExecutor(2) as pool:
        ranks = [pool.submit(open_session, store, rank, 3, (1, 20)[rank]) for rank in (0, 1)]
    assert ["ranks [2]" in str(rank.exception()) for rank in ranks] == [True, True]
