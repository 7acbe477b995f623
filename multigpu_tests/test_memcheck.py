"""The workload of `scripts/memcheck` is right, and leaves out no kernel."""

from unittest import mock

import pytest

from multigpu_tests import memcheck
from symfuse.runtime.launch import kernels
from tests.runtime.fences.source import jit_functions


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_it_launches_every_kernel(new_context):
    ctx = new_context(programs=4)
    with mock.patch.object(kernels, "bind", wraps=kernels.bind) as launch:
        for family in memcheck.FAMILIES:
            family(ctx)
    launched = {call.args[0].__name__ for call in launch.call_args_list}
    files = [found for path, found in jit_functions().items() if "bench" not in path.parts]
    defined = {it.name for found in files for it in found if it.name.endswith("_kernel")}
    defined.remove("admit_next_kernel")  # Kernels call it.
    assert launched == defined, launched ^ defined
