"""The main job, from a built wheel and from a git URL, away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import symfuse

pytestmark = pytest.mark.tooling

ROOT = Path(__file__).parents[1]


def output_of(*command, **options):
    return subprocess.check_output(command, text=True, **options)


@pytest.fixture
def wheel(tmp_path):
    """Built from the source distribution, so that this is tested too."""
    pytest.importorskip("build")
    output_of(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
    return tmp_path / f"symfuse-{symfuse.__version__}-py3-none-any.whl"


@pytest.fixture
def git_url():
    if not ((ROOT / ".git").exists() and shutil.which("git")):
        pytest.skip("not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", ["wheel", pytest.param("git_url", marks=pytest.mark.slow)])
def test_an_installed_copy_runs_the_main_job(request, tmp_path, source):
    site = tmp_path / "site"
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    output_of(*install, "--no-index", "--target", site, request.getfixturevalue(source))
    installed = {path.name.split("-")[0] for path in site.iterdir()} - {"__pycache__"}
    assert installed == {"bin", "symfuse", "_symfuse_plugins.py"}
    assert (site / "symfuse" / "py.typed").exists()

    job = tmp_path / "job.py"
    example = (ROOT / "examples" / "fused_norm.py").read_text()
    job.write_text(f"{example}\nassert symfuse.__file__.startswith({str(site)!r})\n")
    environment = os.environ | {"PYTHONPATH": str(site)}
    command = site / "bin" / "symfuse", "run", "-n", "2", job
    assert "matches PyTorch" in output_of(*command, cwd=tmp_path, env=environment)
