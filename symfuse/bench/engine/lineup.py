"""How each engine is started as each contender, and asked for tokens."""

import json
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

from symfuse.bench.engine.models import Model
from symfuse.bench.engine.process import Engine
from symfuse.runtime.sizes import ceil_div

OURS, NCCL, OWN, LIMIT = CONTENDERS = "symfuse", "nccl", "own", "limit"
"""`OWN` is the engine at its defaults, and `LIMIT` the engine with its collectives removed."""

STREAM_INTERVAL = 8
"""Tokens from one event of a sequence to the next. More events would keep the server busy."""

Events = Iterator[tuple[int, int]]
"""Each has a sequence's index, and how many tokens that has so far."""


class Load(NamedTuple):
    """The most that the benchmark asks of an engine."""

    model: Model
    ranks: int
    batches: list[int]
    length: int
    """Of one sequence."""
    cached_tokens: int


class Launch(NamedTuple):
    command: list[str]
    variables: dict[str, str]


_SAMPLING = {"temperature": 0, "ignore_eos": True, "stream_interval": STREAM_INTERVAL}
VLLM_SERVE = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve"]
VLLM_OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
VLLM_ON_NCCL = {"VLLM_ALLREDUCE_USE_SYMM_MEM": "0", "VLLM_ALLREDUCE_USE_FLASHINFER": "0"}


def _vllm(contender: str, load: Load) -> Launch:
    batches = {1, *load.batches}
    if load.model.is_expert_parallel:  # The requests are spread over the ranks.
        batches |= {ceil_div(batch, load.ranks) for batch in batches}
    compilation: dict[str, object] = {"cudagraph_capture_sizes": sorted(batches)}
    options = {
        "served-model-name": "model",
        "load-format": "dummy",
        "max-model-len": load.length,
        "max-num-seqs": max(load.batches),
        "max-num-batched-tokens": max(load.length, *load.batches),
        # All contenders are up at once, so none may take the memory that is free.
        "kv-cache-memory-bytes": load.cached_tokens * load.model.kv_bytes(load.ranks),
        "gpu-memory-utilization": 0.01,
    }
    flags = ["--skip-tokenizer-init", "--no-enable-prefix-caching", "--disable-log-stats"]
    variables = VLLM_OFFLINE | {"SYMFUSE_VLLM": str(int(contender == OURS))}
    if load.model.is_expert_parallel:
        options |= {"data-parallel-size": load.ranks, "api-server-count": 1}
        flags.append("--enable-expert-parallel")
    else:
        options["tensor-parallel-size"] = load.ranks
        if load.model.has_experts and not load.model.is_quantised and contender != OWN:
            options["moe-backend"] = "triton"  # The fused ending needs it.
    if contender in (NCCL, LIMIT):
        flags.append("--disable-custom-all-reduce")
        variables |= VLLM_ON_NCCL
        compilation["pass_config"] = {"fuse_allreduce_rms": False}
    if contender == LIMIT:
        options["worker-extension-cls"] = f"{__package__}.vllm_limit.WithoutCollectives"
        options["additional-config"] = json.dumps({"collectives": False})  # For its cache's key.
    options["compilation-config"] = json.dumps(compilation)
    flags += [f"--{name}={value}" for name, value in options.items()]
    return Launch([*VLLM_SERVE, str(load.model.folder), *flags], variables)


def _ask_vllm(engine: Engine, prompts: list[list[int]], tokens: int) -> Events:
    usage = {"include_usage": True, "continuous_usage_stats": True}
    request = {"prompt": prompts, "max_tokens": tokens, "stream_options": usage, **_SAMPLING}
    for event in engine.events("/v1/completions", model="model", **request):
        for choice in event["choices"]:
            yield choice["index"], event["usage"]["completion_tokens"]


def _sglang(contender: str, load: Load) -> Launch:
    options = {
        "model-path": load.model.folder,
        "load-format": "dummy",
        "tp-size": load.ranks,
        "context-length": load.length + 8,  # It keeps a few tokens back.
        "max-running-requests": max(load.batches),
        "chunked-prefill-size": -1,
        # All contenders are up at once, so none may take or set aside the memory that is free.
        "max-total-tokens": load.cached_tokens,
        "mem-fraction-static": 0.99,
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    flags += ["--cuda-graph-bs-decode", *map(str, sorted({*load.batches}))]
    flags += ["--skip-tokenizer-init", "--disable-radix-cache"]
    flags.append("--sleep-on-idle")  # Or else each rank of the other contenders spins on a core.
    if contender in (NCCL, LIMIT):
        flags += ["--disable-custom-all-reduce", "--enforce-disable-flashinfer-allreduce-fusion"]
    program = ["-c", "from sglang.cli.main import main; main()"]
    if contender == LIMIT:
        program = ["-m", f"{__package__}.sglang_limit"]
    variables = {"HF_HUB_OFFLINE": "1", "SYMFUSE_SGLANG": str(int(contender == OURS))}
    return Launch([sys.executable, *program, "serve", *flags], variables)


def _ask_sglang(engine: Engine, prompts: list[list[int]], tokens: int) -> Events:
    sampling = {"max_new_tokens": tokens, **_SAMPLING}
    for event in engine.events("/generate", input_ids=prompts, sampling_params=sampling):
        yield event["index"], event["meta_info"]["completion_tokens"]


class Kind(NamedTuple):
    launch: Callable[[str, Load], Launch]
    ask: Callable[[Engine, list[list[int]], int], Events]
    """For that many greedy tokens after each prompt."""


ENGINES = {"vllm": Kind(_vllm, _ask_vllm), "sglang": Kind(_sglang, _ask_sglang)}
"""By the name of the package."""
