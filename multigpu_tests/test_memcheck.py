"""The workload of `scripts/memcheck` is right, and leaves out no kernel."""

import re
from pathlib import Path
from unittest import mock

import pytest

import symfuse
from multigpu_tests import memcheck
from symfuse.runtime.launch import kernels


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_it_launches_every_kernel(new_context):
    ctx = new_context(programs=4)
    with mock.patch.object(kernels, "bind", wraps=kernels.bind) as launch:
        for family in memcheck.FAMILIES:
            family(ctx)
    launched = {call.args[0].__name__ for call in launch.call_args_list}
    root = Path(symfuse.__file__).parent
    sources = [path.read_text() for path in root.rglob("*.py") if "bench" not in path.parts]
    defined = set(re.findall(r"@triton.jit\ndef (\w+_kernel)\(", "".join(sources)))
    defined.remove("admit_next_kernel")  # Kernels call it.
    assert launched == defined, launched ^ defined
