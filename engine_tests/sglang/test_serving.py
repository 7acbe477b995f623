"""With the plugin, SGLang gives the tokens that it gives without."""

import re
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import pytest

from engine_tests.sglang.engine import serve

PROMPTS = [[(17 * length + 5 * i) % 256 for i in range(length)] for length in (1, 4, 9, 23)]
TOKENS = 8
TOLERANCE = 0.125
"""Four steps of a bf16 logit between 4 and 8."""


def answers(engine):
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        return [*pool.map(lambda prompt: engine.generate(prompt, TOKENS), PROMPTS)]


@pytest.fixture(scope="module")
def stock(model, tmp_path_factory):
    with serve(model, tmp_path_factory.mktemp("stock"), plugin=False) as engine:
        expected = answers(engine)
        assert "symfuse fused" not in engine.log and not engine.calls
    return expected


def assert_like_stock(actual, stock):
    """Tokens may part only where the stock engine's choice was close."""
    same = 0
    for ours, theirs in zip(actual, stock, strict=True):
        assert len(ours) == TOKENS
        for (token, top), (stock_token, stock_top) in zip(ours, theirs, strict=True):
            for shared in {token} | (top.keys() & stock_top.keys()):
                assert top[shared] == pytest.approx(stock_top[shared], abs=TOLERANCE)
            if token != stock_token:
                assert stock_top[stock_token] - stock_top[token] <= TOLERANCE
                break
            same += 1
    assert same > len(PROMPTS) * TOKENS / 2


def fused_counts(log):
    return re.findall(r"symfuse fused (\d+) all-reduces with their norms", log)


def test_concurrent_requests_with_chunked_prefill(model, stock, tmp_path):
    with serve(model, tmp_path, "--chunked-prefill-size", "16", spawn=True) as engine:
        # Each layer has two. SGLang completes the last before the final norm.
        assert fused_counts(engine.log) == ["3"]
        assert_like_stock(answers(engine), stock)
        assert engine.log.count("serves group tp:0 of 2 ranks") == 1
        assert "cannot use the hook" not in engine.log
        assert [calls["all_reduce_rmsnorm"] >= 3 for calls in engine.calls] == [True, True]


def test_data_parallel_attention(model, stock, tmp_path):
    with serve(model, tmp_path, "--attn-dp-size", "2") as engine:
        assert_like_stock(answers(engine), stock)
        assert fused_counts(engine.log) == ["0"]
        assert [sum(calls.values()) > 0 for calls in engine.calls] == [True, True]


def test_a_fusion_hook_that_has_moved_gives_a_warning(model, stock, tmp_path):
    hook = "sglang.srt.layers.flashinfer_comm_fusion.flashinfer_allreduce_residual_rmsnorm"
    with serve(model, tmp_path, moved=hook) as engine:
        assert f"cannot use the hook {hook} of SGLang {version('sglang')}" in engine.log
        assert fused_counts(engine.log) == ["0"]
        assert_like_stock(answers(engine), stock)
        assert [calls["all_reduce"] >= 4 for calls in engine.calls] == [True, True]
