"""The same tokens as on NCCL, up to rounding, and from symfuse's kernels.

Greedy runs part at the first near-tie, so they cannot be compared token for token. Instead one
rank scores each engine's own tokens, and the stock engine's distance from that is the yardstick.
"""

import re
import statistics

import pytest
import torch

from engine_tests.machine import GPUS, ON_GPU
from engine_tests.vllm.models import LAYERS
from engine_tests.vllm.servers import LARGE, LARGE_PROMPT, PROMPTS

gpu = pytest.mark.gpu

FP8 = {"quantization": "fp8_per_tensor"}
BY_HAND = {"worker-extension-cls": "engine_tests.vllm.by_hand.ByHand"}
EXPERTS = {"enable-expert-parallel": True, "api-server-count": 1}
PLAIN = {"SYMFUSE_VLLM_MOE": "0"}
TRITON = {"moe-backend": "triton"}
QWEN = {"gdn-prefill-backend": "triton"}  # Its default needs FlashInfer.


def distance(answers, judge, prompts):
    """Means over the tokens: the error of their log-probability, and how far they are from best."""
    errors, regrets = [], []
    for prompt, answer in zip(prompts, answers, strict=True):
        scores = judge.score(prompt, [token for token, _ in answer])
        for (_, logprob), (judged, best) in zip(answer, scores, strict=True):
            errors.append(abs(logprob - judged))
            regrets.append(best - judged)
    return statistics.mean(errors), statistics.mean(regrets)


def assert_as_close_as_stock(ours, stock, judge, prompts=PROMPTS):
    error, regret = distance(ours, judge, prompts)
    stock_error, stock_regret = distance(stock, judge, prompts)
    print(f"error {error:.4f} and {stock_error:.4f}, regret {regret:.4f} and {stock_regret:.4f}")
    assert error <= 2 * stock_error
    assert regret <= stock_regret + stock_error  # Only near-ties go another way.


def served(server, group, prompts=PROMPTS, pooled=False):
    """Its answers to concurrent requests, which ran our kernels and compiled none."""
    before = server.call("symfuse_report")
    answers = server.generate_at_once(prompts)
    for old, new in zip(before, server.call("symfuse_report"), strict=True):
        names = [name for name in new if name.startswith(group)]
        assert len(names) == 1, f"{[*new]}\n{server.log}"
        [name] = names
        assert new[name]["channel"] != old[name]["channel"]
        assert new[name]["kernels"] == old[name]["kernels"]
        assert (new[name]["heap"] > 64 << 20) == (new[name]["pool"] > 0) == pooled
    return answers


def fused_sites(server):
    [count] = {*re.findall(r"symfuse fused (\d+) all-reduces", server.log)}
    return int(count)


def case(name, model, sites, marks=(gpu,), **settings):
    return pytest.param(model, sites, settings, id=name, marks=marks)


EVERY = 2 * LAYERS + 1  # The embedding's too.
CASES = [
    case("by-hand-eager", "dense", LAYERS, (), tp=2, options=BY_HAND),
    case("by-hand-breakable", "dense", LAYERS, tp=2, mode="breakable", options=BY_HAND),
    case("qwen3.5", "qwen3.5", 2 * LAYERS, tp=2, mode="breakable", options=QWEN),
    case("qwen3.5-fp8", "qwen3.5", 2 * LAYERS, tp=2, mode="breakable", options=QWEN | FP8),
    case("piecewise", "dense", EVERY, (), tp=2, mode="piecewise"),
    *(case(f"full-{ranks}", "dense", EVERY, tp=ranks, mode="full") for ranks in (2, 4, 8)),
    case("fp8", "dense", EVERY, tp=2, mode="full", options=FP8),
    case("moe", "moe", EVERY, tp=2, mode="full", variables=PLAIN),
    case("expert-parallel", "moe", 0, dp=2, mode="full", options=EXPERTS, variables=PLAIN),
    case("pipeline", "dense", 0, (), tp=2, pp=2),
]


@pytest.mark.parametrize(("model", "sites", "settings"), CASES)
def test_tokens_are_as_close_to_one_ranks_as_the_stock_engines(start, model, sites, settings):
    ours, stock = (start(model, symfuse=on, **settings) for on in (True, False))
    of_the_model = {k: v for k, v in settings.get("options", {}).items() if k in FP8 | QWEN}
    judge = start(model, symfuse=False, options=of_the_model)
    ours.wait_until_ready()
    answers = served(ours, "dp" if "dp" in settings else "tp")
    assert fused_sites(ours) == sites and "cannot use the hook" not in ours.log
    for server in (stock, judge):
        server.wait_until_ready()
    assert not any(stock.call("symfuse_report"))
    assert_as_close_as_stock(answers, stock.generate_at_once(PROMPTS), judge)


@gpu
def test_a_compiled_large_prefill_writes_to_the_pool(start):
    ours, stock = (start(symfuse=on, tp=2, mode="full", options=LARGE) for on in (True, False))
    judge, prompts = start(symfuse=False, options=LARGE), [LARGE_PROMPT, *PROMPTS[1:]]
    ours.wait_until_ready()
    answers = served(ours, "tp", prompts, pooled=True)
    assert fused_sites(ours) == EVERY and "pool is too small" not in ours.log
    for server in (stock, judge):
        server.wait_until_ready()
    assert_as_close_as_stock(answers, stock.generate_at_once(prompts), judge, prompts)


def operations(server, group):
    """How many calls of each kind the first rank has made."""
    return server.call("symfuse_report")[0][group]["calls"]


@pytest.mark.parametrize("mode", ["piecewise", pytest.param("full", marks=gpu)])
def test_a_gemm_takes_its_all_reduce_along_where_that_wins(start, mode):
    overlapping = {"worker-extension-cls": "engine_tests.vllm.overlapping.Overlapping"}
    ours = start(symfuse=True, tp=2, mode=mode, options=overlapping)
    stock, judge = start(symfuse=False, tp=2, mode=mode), start(symfuse=False)
    ours.wait_until_ready()
    answers = served(ours, "tp")
    assert {"matmul_all_reduce", "all_reduce_rmsnorm"} <= operations(ours, "tp:0").keys()
    assert fused_sites(ours) == EVERY
    for server in (stock, judge):
        server.wait_until_ready()
    assert_as_close_as_stock(answers, stock.generate_at_once(PROMPTS), judge)


@pytest.mark.parametrize("mode", ["piecewise", pytest.param("full", marks=gpu)])
def test_a_tensor_parallel_moe_runs_on_the_fused_ending(start, mode):
    settings = {"tp": 2, "mode": mode, "options": TRITON}
    ours, stock = (start("moe", symfuse=on, **settings) for on in (True, False))
    judge = start("moe", symfuse=False, options=TRITON)
    ours.wait_until_ready()
    answers = served(ours, "tp")
    assert f"symfuse ends {LAYERS} of {LAYERS} MoE layers" in ours.log
    calls = operations(ours, "tp:0")
    assert calls["moe_all_reduce_rmsnorm"] * (LAYERS + 1) == calls["all_reduce_rmsnorm"] * LAYERS
    assert fused_sites(ours) == EVERY and "cannot use the hook" not in ours.log
    for server in (stock, judge):
        server.wait_until_ready()
    assert_as_close_as_stock(answers, stock.generate_at_once(PROMPTS), judge)


@pytest.mark.parametrize("mode", ["eager", pytest.param("full", marks=gpu)])
def test_expert_parallelism_runs_on_dispatch_and_combine(start, mode):
    settings = {"dp": 2, "mode": mode, "options": EXPERTS | TRITON}
    ours = start("moe", symfuse=True, **settings)
    # On the CPU vLLM has no all-gather of unequal shards, so there its own path gets the plugin's.
    stock = start("moe", symfuse=not ON_GPU, variables=PLAIN, **settings)
    judge = start("moe", symfuse=False, options=TRITON)
    ours.wait_until_ready()
    answers = served(ours, "ep")
    assert f"symfuse runs {LAYERS} MoE layers on dispatch and combine" in ours.log
    assert operations(ours, "ep:0").keys() == {"dispatch", "combine"}
    assert "reduce_scatter" not in operations(ours, "dp:0")
    for server in (stock, judge):
        server.wait_until_ready()
    assert_as_close_as_stock(answers, stock.generate_at_once(PROMPTS), judge)


def test_two_eager_ranks_give_the_stock_engines_bits(start):
    """A sum of two terms is the same in any order."""
    options = LARGE if ON_GPU else {}
    ours, stock = servers = [start(symfuse=on, tp=2, options=options) for on in (True, False)]
    for server in servers:
        server.wait_until_ready()
    for prompt in [LARGE_PROMPT] * ON_GPU + PROMPTS[-3:]:
        assert served(ours, "tp", [prompt], pooled=ON_GPU) == [stock.generate(prompt)]


@gpu
def test_a_pretrained_model_on_three_ranks(start, model_folder):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model_folder("pretrained"))
    texts = ["The capital of France is", "1, 2, 3, 4,", "def fibonacci(n):", "Once upon a time"]
    prompts = [tokenizer.encode(text) for text in texts]
    ours, stock = (start("pretrained", symfuse=on, tp=3, mode="full") for on in (True, False))
    judge = start("pretrained", symfuse=False)
    for server in (ours, stock, judge):
        server.wait_until_ready()
    answers = served(ours, "tp", prompts)
    assert tokenizer.decode([token for token, _ in answers[0]]).startswith(" Paris")
    assert fused_sites(ours) == 61
    assert_as_close_as_stock(answers, stock.generate_at_once(prompts), judge, prompts)


@gpu
def test_sleep_and_a_warm_restart_change_no_bit(start, tmp_path):
    settings = {"symfuse": True, "tp": 2, "mode": "full", "options": {"enable-sleep-mode": True}}
    settings["variables"] = {"VLLM_CACHE_ROOT": str(tmp_path / "cache")}
    with start(**settings) as cold:
        cold.wait_until_ready()
        first = served(cold, "tp", PROMPTS[-1:])
        cold.post("/sleep?level=1")
        cold.post("/wake_up")
        assert served(cold, "tp", PROMPTS[-1:]) == first
    warm = start(**settings)
    warm.wait_until_ready()
    assert "Directly load" in warm.log and fused_sites(warm) == EVERY
    assert served(warm, "tp", PROMPTS[-1:]) == first


@gpu
def test_the_engine_sizes_its_kv_cache_around_the_heap(start):
    share = 0.3 if GPUS < 2 else 0.9
    automatic = {"kv-cache-memory-bytes": None, "gpu-memory-utilization": share}
    server = start(symfuse=True, tp=2, mode="full", options=automatic)
    server.wait_until_ready()
    assert len(served(server, "tp")) == len(PROMPTS)
    gib = float(re.search(r"Available KV cache memory: ([\d.]+) GiB", server.log)[1])
    assert gib > share * torch.cuda.get_device_properties(0).total_memory / 2**30 / 2
