"""The examples, run as a user runs them.

The Llama tests use the folder in $SYMFUSE_TEST_MODEL, or else fetch SmolLM2 from the hub.
"""

import os
import re
from pathlib import Path

import pytest

from multigpu_tests.launchers.test_launchers import SYMFUSE_RUN, finish

pytestmark = pytest.mark.tooling


@pytest.fixture
def example(pytestconfig):
    variables = {"CUDA_VISIBLE_DEVICES": ""} if pytestconfig.getoption("device") == "cpu" else {}

    def run(name, ranks, *arguments):
        script = str(Path("examples", name))
        return finish([*SYMFUSE_RUN, "-n", str(ranks), script, *arguments], variables)

    return run


@pytest.fixture(scope="module")
def model():
    pytest.importorskip("transformers")
    if folder := os.environ.get("SYMFUSE_TEST_MODEL"):
        return folder
    from huggingface_hub import hf_hub_download

    names = "config", "generation_config", "tokenizer_config", "tokenizer"
    try:
        for name in (*(f"{name}.json" for name in names), "model.safetensors"):
            path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name)
        return str(Path(path).parent)
    except OSError as error:
        pytest.skip(f"SYMFUSE_TEST_MODEL is unset, and the hub is out of reach: {error}")


@pytest.mark.slow  # tests/test_packaging.py runs it on two ranks.
def test_fused_norm(example, pytestconfig):
    status, output = example("fused_norm.py", 3)
    assert status == 0
    assert f"3 ranks on {pytestconfig.getoption('device')}" in output


@pytest.mark.gpu  # It needs none, but mostly sleeps.
def test_late_peer(example):
    status, output = example("late_peer.py", 2)
    assert status == 0
    assert re.search(r"sequential.*rank 0 0%\n.*overlapped.*rank 0 50%", output, re.DOTALL)


@pytest.mark.slow
def test_footprint(example):
    status, output = example("footprint.py", 2, "--rows", "4")
    assert status == 0
    assert re.search(r"first call [\d.]+ s\n4 rows: \d+ us.* temporaries 0 MiB", output)


def test_llamas_first_layers_agree_with_transformers(example, model):
    options = ("--model", model, "--layers", "2", "--tokens", "2", "--check")
    status, output = example("llama.py", 3, *options)
    assert status == 0
    assert "check passed" in output


@pytest.mark.slow
def test_llama_agrees_with_transformers(example, model):
    status, output = example("llama.py", 3, "--model", model, "--tokens", "4", "--check")
    assert status == 0
    assert "check passed" in output
    if "SYMFUSE_TEST_MODEL" not in os.environ:  # a folder may hold only part of the model
        assert "The capital of France" in output


@pytest.mark.slow
def test_llama_refuses_ranks_that_do_not_divide_its_heads(example, model):
    status, output = example("llama.py", 2, "--model", model, "--layers", "1")
    assert status != 0
    assert "3 KV heads do not split over 2 ranks" in output
