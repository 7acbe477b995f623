"""Command-line options and markers that both test folders share."""

import os
import tempfile
import zlib

import pytest
import torch

MARKERS = [
    "gpu: needs a GPU, and is skipped on the CPU",
    "inductor: on the CPU it builds C++, and is skipped without --inductor",
    "slow: it is in neither --half",
    "ranks(*sizes): the world sizes that the test runs at",
    "kills_rank(rank): that rank's process is expected to die; skipped under MPS",
]


def pytest_addoption(parser):
    group = parser.getgroup("symfuse")
    group.addoption(
        "--device",
        choices=["cpu", "cuda"],
        default="cuda" if torch.cuda.is_available() else "cpu",
        help="where the kernels run (default: the GPUs if there are any)",
    )
    group.addoption(
        "--ranks",
        type=lambda text: [int(size) for size in text.split(",")],
        help="world sizes to run, such as 2,8 (default: up to 8)",
    )
    group.addoption(
        "--programs",
        type=int,
        help="each context's budget of programs; lower it when several runs share a GPU",
    )
    group.addoption(
        "--half",
        type=int,
        choices=[0, 1],
        help="run this half of the tests, which their names decide",
    )
    group.addoption(
        "--inductor",
        action="store_true",
        help="run the tests of Inductor's generated code on the CPU too",
    )


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    # The tables that `symfuse tune` has stored on this machine would change the algorithms.
    no_tables = tempfile.TemporaryDirectory()
    config.add_cleanup(no_tables.cleanup)
    os.environ["SYMFUSE_TUNING_DIR"] = no_tables.name


def pytest_collection_modifyitems(config, items):
    if (half := config.getoption("half")) is not None:
        quick = (item for item in items if not item.get_closest_marker("slow"))
        items[:] = [item for item in quick if zlib.crc32(item.nodeid.encode()) >> 16 & 1 == half]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and item.config.getoption("device") == "cpu":
        pytest.skip("needs a GPU")
    if item.get_closest_marker("inductor") and item.config.getoption("device") == "cpu":
        if not item.config.getoption("inductor"):
            pytest.skip("scripts/test-integrations runs it")
