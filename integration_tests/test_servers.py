"""The plugins in the real packages. Each job is a script, since a plugin loads once a process."""

import pytest

from integration_tests.processes import run_ranks


@pytest.mark.parametrize("server", ["vllm", "sglang"])
def test_two_ranks_run_the_kernels(server, tmp_path):
    variables = {f"SYMFUSE_{server.upper()}": "1", "VLLM_CACHE_ROOT": str(tmp_path)}
    log = run_ranks(2, tmp_path, "-m", f"integration_tests.{server}_job", tmp_path, **variables)
    assert log.count("serves group tp:0 of 2 ranks") == 1, log
    assert log.count("all checks passed") == 2


@pytest.mark.parametrize(
    "loading",
    [
        "from vllm.platforms import current_platform",
        "from sglang.srt.plugins import load_plugins; load_plugins()",
    ],
    ids=["vllm", "sglang"],
)
def test_a_plugin_that_is_off_imports_nothing(loading, tmp_path):
    report = "print('loaded:', [name for name in sys.modules if name.lstrip('_')[:7] == 'symfuse'])"
    log = run_ranks(1, tmp_path, "-c", f"import sys; {loading}; {report}")
    assert "loaded: ['_symfuse_plugins']" in log
