"""A rank fails in mid-decode, and no result of that step reaches a caller."""

import math
import time

import pytest

from engine_tests.sglang.engine import FATAL_POSITION, STEP_TIMEOUT, serve

HEALTHY = 4
"""Tokens before the fault."""
PROMPT = [*range(FATAL_POSITION - HEALTHY)]


def run_into_the_fault(engine, **options):
    """The log-probabilities of the tokens that came, and the error that came after them."""
    values, error = [], ""
    for event in engine.stream(PROMPT, HEALTHY + 4, **options):
        about = event.get("meta_info", {})
        values = [value for value, *_ in about.get("output_token_logprobs", ())] or values
        assert len(event.get("output_ids", ())) <= len(values)
        error = (event.get("error") or about["finish_reason"] or {}).get("message", "")
    return values, error


def assert_failed_cleanly(engine, values, name):
    waited = time.time() - (engine.folder / "struck").stat().st_mtime
    assert 0 < len(values) <= HEALTHY, engine.log
    assert all(value is not None and math.isfinite(value) for value in values)
    assert waited < STEP_TIMEOUT + 10
    engine.process.wait(30)
    assert f"symfuse: {name}" in engine.log


def test_a_rank_dies(model, tmp_path):
    with serve(model, tmp_path, fault="dies") as engine:
        values, _ = run_into_the_fault(engine)  # SGLang may stop answering first.
        assert_failed_cleanly(engine, values, "PeerTimeoutError: rank 1 died")


@pytest.mark.parametrize(
    ("arguments", "orders", "name"),
    [
        ([], {"fault": "disagrees"}, "MismatchError: ranks disagree"),
        (["--disable-overlap-schedule"], {"fault": "stalls"}, "PeerTimeoutError: rank 0 waited"),
        ([], {"fault": "stalls", "stuck": True}, "PeerTimeoutError: rank 0 waited"),
        ([], {"fault": "disagrees", "stages": 2, "stage": 1}, "MismatchError: in pipeline stage 1"),
    ],
    ids=[
        "disagrees",
        "stalls without overlap",
        "stalls, and its peer is stuck",
        "in a later stage",
    ],
)
def test_the_caller_gets_the_error(model, tmp_path, arguments, orders, name):
    with serve(model, tmp_path, *arguments, **orders) as engine:
        values, error = run_into_the_fault(engine)
        assert_failed_cleanly(engine, values, name)
        assert error.startswith(name)


def test_with_data_parallel_attention(model, tmp_path):
    with serve(model, tmp_path, "--attn-dp-size", "2", fault="disagrees") as engine:
        values, error = run_into_the_fault(engine, routed_dp_rank=1)
        assert_failed_cleanly(engine, values, "MismatchError")
        assert error.startswith("MismatchError")


def test_no_embedding_comes_from_a_failed_step(model, tmp_path):
    with serve(model, tmp_path, "--is-embedding", fault="disagrees") as engine:
        assert all(map(math.isfinite, engine.post("/encode", input_ids=[7]).json()["embedding"]))
        response = engine.post("/encode", input_ids=[*range(100, 100 + FATAL_POSITION)])
        assert response.status_code == 500 and "MismatchError" in response.text


def test_without_the_check_a_wrong_token_gets_out(model, tmp_path):
    """The control for the tests above."""
    with serve(model, tmp_path, fault="disagrees", unchecked=True) as engine:
        values, _ = run_into_the_fault(engine)
        assert len(values) > HEALTHY
        assert values[HEALTHY] is None or math.isnan(values[HEALTHY])
