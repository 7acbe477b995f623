"""Who may be sent a descriptor, and whose is taken."""

import contextlib
import os
import secrets

import pytest

import symfuse
from symfuse.runtime.memory.cpu import HostRegion, map_host_region
from symfuse.runtime.startup import descriptors
from tests.runtime.test_presence import NOBODY, forked

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


def listen(address):
    listener = descriptors._socket()
    listener.bind(f"\0{address}")
    listener.listen()
    return listener


@pytest.fixture
def address():
    return f"symfuse-test-{secrets.token_hex(8)}"


@pytest.mark.parametrize("is_a_rank", [True, False])
def test_only_a_ranks_files_are_taken(address, is_a_rank):
    region = HostRegion(4096)
    region.view(0, 1).fill_(7)
    with listen(address) as listener, contextlib.ExitStack() as received:
        descriptors._send([region.handle], 1, os.getpid(), address)
        local = descriptors._receive(listener, {os.getpid() + (not is_a_rank)}, received)
        assert [map_host_region(handle)[0] for handle in local.values()] == [7] * is_a_rank
        assert region.handle not in local.values()


@pytest.mark.parametrize("listener", ["another process", "another user"])
def test_nothing_is_sent_to_a_socket_that_is_not_the_ranks(address, listener):
    if listener == "another user" and os.geteuid():
        pytest.skip("only root can become another user")
    region, kept = HostRegion(4096), []

    def stranger():
        if listener == "another user":
            os.setuid(NOBODY - 1)
        kept.append(listen(address))
        return "listening"

    with forked(stranger) as (pid, _):
        rank = pid if listener == "another user" else os.getpid()
        with pytest.raises(symfuse.UnsupportedDeviceError, match="not known to be that rank's"):
            descriptors._send([region.handle], 1, rank, address)
