"""Fixtures for the single-process tests."""

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.tensors import poisoned_allocations

# The same examples in every run, and no time limit: a first call may have to compile.
settings.register_profile(
    "symfuse",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=12,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("symfuse")


@pytest.fixture
def device(pytestconfig):
    """The device under test. While a test has it, fresh allocations hold junk."""
    with poisoned_allocations():
        yield torch.device(pytestconfig.getoption("device"))
