"""If the plugin cannot load, SGLang does not start."""

import subprocess
import sys
from importlib.metadata import version

import pytest

from engine_tests.sglang.engine import start

FAILURE = f"SYMFUSE_SGLANG is set, but symfuse cannot load into SGLang {version('sglang')}"
GROUP = "from sglang.srt.distributed.parallel_state import GroupCoordinator as Group"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ("import sys; sys.modules['symfuse.api.norms'] = None", "symfuse.api.norms"),
        (f"{GROUP}; del Group.all_gatherv", "GroupCoordinator.all_gatherv has moved"),
        (f"{GROUP}; Group.all_reduce = lambda self, input_, op: 0", "takes (self, input_, op)"),
    ],
    ids=["an import fails", "a hook is missing", "a hook has other parameters"],
)
def test_loading_ends_the_process(damage, cause, monkeypatch):
    monkeypatch.setenv("SYMFUSE_SGLANG", "1")
    script = "from engine_tests.sglang import stand_ins; stand_ins.install(); "
    script += f"{damage}; from sglang.srt.plugins import load_plugins; load_plugins()"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode == 1 and FAILURE in run.stderr and cause in run.stderr, run.stderr


def test_a_server_does_not_start_without_the_check(model, tmp_path):
    hook = "sglang.srt.disaggregation.utils.MetadataBuffers.set_buf"
    with start(model, tmp_path, missing=hook) as engine:
        assert engine.process.wait(300) != 0
        assert FAILURE in engine.log and f"the hook {hook} has moved" in engine.log
