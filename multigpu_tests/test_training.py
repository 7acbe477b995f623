"""The fine-tuning example, launched as a user does."""

import os

import pytest
import torch

from multigpu_tests.launchers.test_launchers import ROOT, SYMFUSE_RUN, finish

pytestmark = [pytest.mark.tooling, pytest.mark.slow]


@pytest.fixture
def launch(pytestconfig, tmp_path):
    """In a folder of the test's own, where the program may write."""
    variables = {"CUDA_VISIBLE_DEVICES": ""} if pytestconfig.getoption("device") == "cpu" else {}
    variables["PYTHONPATH"] = os.pathsep.join([str(ROOT), *filter(None, [os.getenv("PYTHONPATH")])])

    def run(ranks, *command):
        command = ["env", "-C", tmp_path, *SYMFUSE_RUN, "-n", ranks, *command]
        return finish([*map(str, command)], variables)

    return run


def test_fine_tuning_follows_one_process_across_world_sizes(launch, tmp_path):
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models

    sizes = {"hidden_size": 48, "intermediate_size": 36, "vocab_size": 128, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(num_attention_heads=12, num_key_value_heads=6, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "tiny")
    letters = Tokenizer(models.BPE({chr(i): i for i in range(128)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(
        tmp_path / "tiny"
    )

    common = [ROOT / "examples/finetune.py", "--model", "tiny", "--tokens", 7, "--lr", 0.01]
    status, output = launch(2, *common, "--steps", 2, "--save", "saved")
    assert status == 0, output
    status, output = launch(3, *common, "--steps", 4, "--resume", "saved", "--check")
    assert status == 0, output
    assert "step 2:" not in output and "step 4:" in output and "check passed" in output
