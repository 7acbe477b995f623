"""The recipes of docs/training.md, launched as a user does."""

import os

import pytest

from multigpu_tests.launchers.test_launchers import ROOT, SYMFUSE_RUN, finish
from multigpu_tests.test_docs import blocks

pytestmark = [pytest.mark.tooling, pytest.mark.slow]

RECIPES = [block for block in blocks("docs/training.md") if block.startswith("import ")]
NAMES = ["DistributedDataParallel", "fully_shard", "RowwiseParallel", "Trainer", "from_linear"]


@pytest.fixture
def launch(pytestconfig, tmp_path):
    """In a folder of the test's own, where the program may write."""
    variables = {"CUDA_VISIBLE_DEVICES": ""} if pytestconfig.getoption("device") == "cpu" else {}
    variables["PYTHONPATH"] = os.pathsep.join([str(ROOT), *filter(None, [os.getenv("PYTHONPATH")])])

    def run(ranks, *command):
        command = ["env", "-C", tmp_path, *SYMFUSE_RUN, "-n", ranks, *command]
        return finish([*map(str, command)], variables)

    return run


@pytest.mark.parametrize(("name", "recipe"), [*zip(NAMES, RECIPES, strict=True)], ids=NAMES)
def test_a_recipe_passes_its_own_checks(launch, tmp_path, name, recipe):
    assert name in recipe and "assert" in recipe
    if name == "Trainer":
        pytest.importorskip("transformers")
        pytest.importorskip("accelerate")
    (tmp_path / "recipe.py").write_text(recipe)
    status, output = launch(2, "recipe.py")
    assert status == 0, output
