"""Command lines from nccl-tests, and the cases that any command line leads to."""

from types import SimpleNamespace

import pytest
import torch

from symfuse.bench import command
from symfuse.bench.plan import plan
from symfuse.cli import main

pytestmark = pytest.mark.tooling

TEAM = SimpleNamespace(rank=0, world_size=2, device=torch.device("cpu"), on_gpu=True)


@pytest.fixture
def options_of(monkeypatch):
    monkeypatch.setattr(command, "_start", lambda options, _: options)
    return lambda line: main(["bench", *line.split()])


@pytest.mark.parametrize(
    ("line", "what", "sizes"),
    [
        (
            "all_reduce_perf -b 8 -e 128M -f 2 -g 1",
            "all-reduce float32",
            [8 << n for n in range(25)],
        ),
        ("./build/all_gather_perf_mpi", "all-gather float32", [32 << 20]),
        ("reduce_scatter_perf -b 1M -e 3M", "reduce-scatter float32", [1 << 20, 2 << 20, 3 << 20]),
        ("broadcast_perf -b1k -e3k -i1k -f1 -dhalf", "broadcast float16", [1024, 2048, 3072]),
        ("alltoall_perf --minbytes=16 -e 64 -i 16 -f 2", "all-to-all float32", [16, 32, 64]),
        ("alltoall -b 1K -e 4K", "all-to-all bfloat16", [1024, 4096]),
        ("all_reduce -b 1K -e 2K -i 512", "all-reduce bfloat16", [1024, 1536, 2048]),
        ("all-reduce --quick", "all-reduce bfloat16", [1 << 10, 1 << 20, 1 << 28]),
        ("all-reduce --behind-gemm --hidden 8", "all-reduce bfloat16", [16, 128, 1024]),
    ],
)
def test_sizes_and_types(options_of, line, what, sizes):
    cases = plan(options_of(line), TEAM)
    assert {f"{case.operation} {case.dtype}".replace("torch.", "") for case in cases} == {what}
    assert [case.size for case in cases] == sizes


def test_all_types_reductions_and_roots(options_of):
    cases = plan(options_of("all_reduce_perf broadcast_perf barrier -d all -o all -r -1"), TEAM)
    found = [(case.operation, case.dtype, case.reduction, case.root) for case in cases]
    assert len({*found}) == len(found) == 8 * 4 + 8 * 2 + 1
    assert ("all-reduce", torch.int8, "avg", 0) in found
    assert ("broadcast", torch.float64, None, 1) in found


def test_every_flag_is_taken_at_its_default(options_of, capsys):
    usual = "-t 1 -g 1 -b 32M -e 32M -i 1M -m 1 -w 1 -N 1 -p 0 -I 0 -K 0 -c 1 -o sum -d float -r 0"
    usual += " -z 0 -y 0 -C 0 -R 0 -x 0 -D 0 -S 0 -M 0 -u 0"
    assert options_of(f"all_reduce_perf {usual}") == options_of("all_reduce_perf")
    assert capsys.readouterr().err == ""


def test_flags_of_the_method(options_of, tmp_path, capsys):
    options = options_of(f"all_reduce_perf -z 1 -a 1 -N 3 -T 30 -R 2 -J {tmp_path}/run.json")
    assert (options.blocking, options.replays, options.over_ranks, options.cycles) == (1, 0, 1, 3)
    assert (options.timeout, options.json) == (30, f"{tmp_path}/run.json")
    assert "-R 2 has no effect: see the contenders symfuse/heap" in capsys.readouterr().err


def test_the_named_layers_have_their_sizes(options_of):
    cases = plan(options_of("moe-layer --rows 8192"), TEAM)
    assert [(*case.traits, case.routed_bytes >> 20) for case in cases] == [
        (name, f"{routing} routing", mib)
        for name, mib in (("qwen3-30b", 512), ("deepseek-v3", 1792), ("gpt-oss-20b", 360))
        for routing in ("uniform", "skewed")
    ]
    qwen, skewed = cases[:2]
    assert qwen.flops == 2 * 65536 * 2048 * 768 * 3
    busiest = [case.ids.flatten().bincount().max() / 512 for case in (qwen, skewed)]
    assert busiest[0] < 1.2 and busiest[1] > 10  # times the mean
    assert skewed.ids.sort().values.diff().all()


def test_a_layer_reads_only_the_chosen_experts(options_of):
    [case] = plan(options_of("moe-layer --layer Qwen3-30B --rows 1 --routing uniform"), TEAM)
    assert case.read_bytes == 8 * 3 * 2048 * 768 * 2 + 2048 * 2 + 8 * 8


def test_sizes_describe_a_layer_of_ones_own(options_of):
    [case] = plan(options_of("moe-layer --experts 6 --top-k 2 --rows 1 --routing skewed"), TEAM)
    assert case.traits == ["top 2 of 6 experts with 2048 channels", "skewed routing"]


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("all_reduce_perf -b 8 -e 128M -f 2 -g 8", "type --ranks 8 in its place"),
        ("all_reduce_perf --nthreads 4", "type --ranks 4 in its place"),
        ("all_reduce_perf -m 10", "type -n 10"),
        ("all_reduce_perf -V 8", "type --sms 8"),
        ("all_reduce_perf -x 2", "set NCCL_CTA_POLICY=2"),
        ("all_reduce_perf -z 1 -G 4", "leave out -z or -G"),
        ("all_reduce_perf -b 8 -e 8G", "make 8192 sizes: add -f 2"),
        ("all_reduce_perf -d f8e4m3", "is not one of bfloat16"),
        ("broadcast_perf -r 2 --ranks 2", "the last one is 1"),
        ("build/sendrecv_perf", "the nearest is alltoall_perf"),
        ("mpirun -np 8 all_reduce_perf", "put mpirun and its options before"),
        ("moe-layer --ranks 2", "runs on one rank"),
        ("moe-layer --layer qwen3-30b --hidden 64", "has its own sizes"),
        ("moe --layer qwen3-30b", "is for moe-layer"),
        ("moe-layer --layer llama", "'llama' is not one of qwen3-30b"),
        ("all-gather --behind-gemm", "is for all-reduce"),
        ("all-reduce --behind-gemm -e 1M", "takes --rows"),
        ("all-reduce --sms 8 --peers torch-symm", "cannot limit torch-symm"),
        ("all-reduce --sms 8 --backend", "without --backend"),
    ],
)
def test_what_cannot_apply_says_what_to_type(line, advice, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *line.split()])
    assert advice in capsys.readouterr().err
