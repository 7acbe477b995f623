"""What needs no second rank: who stands in for whom, and the kernels that hosts add."""

import inspect
from collections import Counter

import pytest
import torch

import symfuse
from symfuse.hosts import checkpoints, fold
from symfuse.runtime import spanning
from symfuse.runtime.arch import ARCHITECTURES
from symfuse.runtime.topology import Topology
from tests import reference
from tests.offline import offline_context
from tests.tensors import assert_same_bits, random
from tests.test_compile import GPUS


@pytest.mark.parametrize("sizes", [(8,) * 64, (16, 3, 1), (1, 1)])
def test_every_rank_has_one_proxy_on_each_host(sizes):
    # Ranks are dealt out to the hosts in turn.
    identities = [host for turn in range(16) for host, size in enumerate(sizes) if turn < size]
    views = [Topology.of(identities, rank) for rank in range(len(identities))]
    pairs = Counter((view.rank, proxy) for view in views for proxy in view.proxies)
    assert pairs == Counter((client, view.rank) for view in views for client in view.clients)
    for view in views[:20]:
        assert [identities[proxy] for proxy in view.proxies] == list(range(len(sizes)))
        assert view.rank in view.proxies
        assert not view.is_even or view.clients == view.proxies


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16])
def test_an_average_over_more_ranks_than_a_byte_can_count(pytestconfig, dtype):
    terms = random((3, 50), dtype).to(pytestconfig.getoption("device"))
    total = reference.reduce(
        [term.cpu().float() if dtype != torch.int8 else term.cpu() for term in terms]
    )
    expected = (total.double() / 200).float() if dtype != torch.int8 else total.int() / 200
    assert_same_bits(fold.fold(terms, torch.empty_like(terms[0]), "avg", 200), expected.to(dtype))


@pytest.mark.parametrize(
    "arch", [pytest.param(arch, marks=[pytest.mark.slow] * (arch != "sm_90")) for arch in GPUS]
)
def test_kernels_build_without_spills(arch, monkeypatch):
    monkeypatch.setattr(fold, "arch_of", lambda _: ARCHITECTURES[arch])
    stamps, terms = torch.empty(9, dtype=torch.int64), torch.empty(8, 4096)
    with offline_context(arch, 8) as (ctx, built):
        checkpoints.depart(ctx, stamps, 1, 0)
        checkpoints.arrive(ctx, stamps, 1, 0)
        checkpoints.seal(ctx, [terms])
        fold.fold(terms, terms[0].bfloat16(), "avg", 24)
    assert [kernel.spilled for kernel in built] == [0] * 4
    assert "ld.global.v4" in built[-1].assembly or "global_load_dwordx4" in built[-1].assembly


def test_every_operation_has_a_form_with_its_parameters():
    def parameters(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    public = {name: getattr(symfuse, name) for name in symfuse.__all__}
    operations = {
        name: parameters(function)
        for name, function in public.items()
        if inspect.isfunction(function) and "ctx" in inspect.signature(function).parameters
    }
    del operations["warm_up"]  # It only calls the others.
    assert {name: parameters(form) for name, form in spanning._forms.items()} == operations
