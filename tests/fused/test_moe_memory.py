"""The layer's memory, counted from the allocations of real plans at real sizes."""

import weakref
from unittest import mock

import pytest
import torch

import symfuse
from tests.api.test_safe_calls import without_kernels

LAYERS = {  # Experts, hidden, intermediate, top_k, and the type of the weights.
    "Qwen3-30B": (128, 2048, 768, 8, torch.bfloat16),
    "DeepSeek-V3": (32, 7168, 2048, 8, torch.float8_e4m3fn),
    "gpt-oss-20b": (32, 2880, 2880, 4, torch.uint8),
}


def untouched_experts(count, hidden, inner, dtype):
    keywords = {}
    for name, rows, width in ("w1", 2 * inner, hidden), ("w2", hidden, inner):
        keywords[name] = torch.empty(
            count, rows, width // (1 + (dtype == torch.uint8)), dtype=dtype
        )
        if dtype == torch.uint8:
            keywords[f"{name}_scale"] = torch.empty(count, rows, width // 32, dtype=dtype)
        elif dtype.itemsize == 1:
            keywords[f"{name}_scale"] = torch.empty(count, rows // 128, width // 128)
    return symfuse.Experts(**keywords)


def peak_bytes(world_size, tokens, count, hidden, inner, top_k, dtype):
    live, peak, allocate = weakref.WeakValueDictionary(), 0, torch.empty_strided

    def counted(*args, **options):
        nonlocal peak
        tensor = allocate(*args, **options)
        live[id(tensor)] = tensor
        peak = max(peak, sum(it.nbytes for it in live.values()))
        return tensor

    x, ids = torch.empty(tokens, hidden, dtype=torch.bfloat16), torch.empty(tokens, top_k).int()
    experts = untouched_experts(count, hidden, inner, dtype)
    with without_kernels(world_size) as ctx, mock.patch("torch.empty_strided", counted):
        symfuse.moe(x, ids, ids.float(), experts, ctx, max_tokens=tokens)
    return peak


@pytest.mark.parametrize("name", LAYERS)
def test_one_rank_takes_little_more_than_its_routed_rows(name):
    _, hidden, _, top_k, _ = layer = LAYERS[name]
    one_way = 8192 * top_k * hidden * 2
    assert one_way < peak_bytes(1, 8192, *layer) <= 1.5 * 2 * one_way
    assert peak_bytes(1, 8190, *layer) <= 10 * peak_bytes(1, 819, *layer)


@pytest.mark.parametrize("count", [2, 32])
def test_several_ranks_take_the_rows_of_the_worst_routing(count):
    rows = 8 * 128 * min(8, count)
    peak = peak_bytes(8, 128, count, 7168, 2048, 8, torch.bfloat16)
    assert rows * 7168 * 2 < peak < rows * (7168 + 2048) * 2 + 2 * 8 * 128 * 7168 * 2
