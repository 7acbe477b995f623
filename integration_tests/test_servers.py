"""The plugins in the real packages. Each job is a script, since a plugin loads once a process."""

import importlib.metadata
import importlib.util

import pytest

from engine_tests.vllm.servers import machine_variables
from integration_tests.processes import run_ranks


def needs(server):
    return pytest.mark.skipif(not importlib.util.find_spec(server), reason=f"needs {server}")


def on(server, *values):
    return pytest.param(*values or [server], id=server, marks=needs(server))


@pytest.mark.parametrize("server", [on("vllm"), on("sglang")])
def test_two_ranks_run_the_kernels(server, tmp_path):
    variables = {f"SYMFUSE_{server.upper()}": "1", "VLLM_CACHE_ROOT": str(tmp_path)}
    log = run_ranks(2, tmp_path, "-m", f"integration_tests.{server}_job", tmp_path, **variables)
    assert log.count("serves group tp:0 of 2 ranks") == 1, log
    assert log.count("all checks passed") == 2
    if server == "vllm":  # Its job moves one hook.
        hook = f"ops.fused_allreduce_rms_norm.fused_allreduce_rms_norm of vLLM {vllm_version()}"
        assert log.count("cannot use the hook") == log.count(hook) == 2, log


@needs("vllm")
@pytest.mark.parametrize(
    ("tp", "dp", "line"),
    [
        (2, 1, "ends 3 of 5 MoE layers with moe_all_reduce_rmsnorm"),
        (1, 2, "runs 2 MoE layers on dispatch and combine"),
        (2, 2, "runs 2 MoE layers on dispatch and combine"),
    ],
    ids=["tensor-parallel", "expert-parallel", "sequence-parallel"],
)
def test_vllms_moe_layers_run_the_kernels(tp, dp, line, tmp_path):
    variables = machine_variables(tp * dp) | {"ENGINE_TEST_MACHINE": "cpu", "HF_HUB_OFFLINE": "1"}
    variables |= {"SYMFUSE_VLLM": "1", "VLLM_CACHE_ROOT": str(tmp_path)}
    job = "-m", "integration_tests.vllm_moe_job", tmp_path, tp, dp
    log = run_ranks(tp * dp, tmp_path, *job, **variables)
    assert log.count("all checks passed") == tp * dp
    assert log.count(line) == log.count("to vLLM: the shared expert is among the routed") == 1, log
    hook = f"hook vllm.model_executor.layers.fused_moe of vLLM {vllm_version()}"
    assert log.count("cannot use the hook") == log.count(hook) == tp * dp, log


def vllm_version():
    return importlib.metadata.version("vllm")


@needs("vllm")
@pytest.mark.parametrize(
    ("damage", "hook"),
    [
        ("sys.modules['symfuse.integrations.vllm.builtin'] = None", "integrations.vllm.builtin"),
        ("import vllm.v1.worker.worker_base as w; del w.WorkerBase.sample_tokens", "sample_tokens"),
    ],
    ids=["import", "hook"],
)
def test_vllm_does_not_start_if_the_plugin_cannot_load(damage, hook, tmp_path):
    use = "from vllm.platforms import current_platform as p; p.get_device_communicator_cls()"
    program = f"import sys; {damage}; {use}; import symfuse.integrations.vllm.communicator"
    with pytest.raises(AssertionError) as failure:
        run_ranks(1, tmp_path, "-c", program, SYMFUSE_VLLM="1")
    last = [line for line in str(failure.value).splitlines() if f"vLLM {vllm_version()}" in line]
    assert hook in last[-1]


@pytest.mark.parametrize(
    "loading",
    [
        on("vllm", "from vllm.platforms import current_platform"),
        on(
            "sglang",
            "from engine_tests.sglang import stand_ins; stand_ins.install(); "
            "from sglang.srt.plugins import load_plugins; load_plugins()",
        ),
    ],
)
def test_a_plugin_that_is_off_imports_nothing(loading, tmp_path):
    report = "print('loaded:', [name for name in sys.modules if name.lstrip('_')[:7] == 'symfuse'])"
    log = run_ranks(1, tmp_path, "-c", f"import sys; {loading}; {report}")
    assert "loaded: ['_symfuse_plugins']" in log
