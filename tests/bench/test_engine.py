"""The engine benchmark's flags, turns, table and file. `engine_tests` runs it on real engines."""

import json
import sys
from itertools import accumulate
from pathlib import Path

import pytest

from symfuse import cli
from symfuse.bench.engine import lineup, models
from symfuse.bench.engine.process import Engine, EngineError
from symfuse.bench.engine.report import EngineReport
from symfuse.bench.engine.steps import Arrival, pace

SAVED = Path(__file__).with_name("test_engine_v1.json")

SERVER = """
import json, os, socket, sys
from http.server import BaseHTTPRequestHandler, HTTPServer

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with open(sys.argv[2], "a") as turns:
            print(sys.argv[1], file=turns)
        self.do_GET()
        most = asked["max_tokens"]
        for tokens in [*range(1, most, asked["stream_interval"]), most]:
            for index in range(len(asked["prompt"])):
                event = {"choices": [{"index": index}], "usage": {"completion_tokens": tokens}}
                if sys.argv[1] == "failing":
                    event = {"error": {"message": "the engine died"}}
                self.wfile.write(f"data: {json.dumps(event)}\\n\\n".encode())
        self.wfile.write(b"data: [DONE]\\n\\n")

print("symfuse serves group tp:0", flush=True)
assert os.environ["VLLM_HOST_IP"] == os.environ["SGLANG_HOST_IP"] == sys.argv[-3]
HTTPServer.address_family = socket.AF_INET6 if ":" in sys.argv[-3] else socket.AF_INET
socket.getfqdn = str  # Or the server would ask a resolver for its own name.
HTTPServer((sys.argv[-3], int(sys.argv[-1])), Handler).serve_forever()
"""


def bench(capsys, *arguments):
    try:
        status = cli.main(["bench", *map(str, arguments)])
    except SystemExit as error:
        status = error.code
    return status, "".join(capsys.readouterr())


def test_contenders_take_turns(capsys, tmp_path, monkeypatch):
    def launch(contender, load):
        return lineup.Launch([sys.executable, "-c", SERVER, contender, tmp_path / "turns"], {})

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    kind = lineup.ENGINES["vllm"]._replace(launch=launch)
    monkeypatch.setitem(lineup.ENGINES, "pytest", kind)  # Any package that is installed.
    flags = "--engine=pytest --ranks=2 --model=shallow --rows=3 --rounds=2 --peers=nccl"
    status, output = bench(capsys, "engine", *flags.split(), "--json", tmp_path / "report.json")
    assert status == 0 and "shallow, 4 layers" in output
    ours_first, nccl_first = ["symfuse", "nccl"] * 2, ["nccl", "symfuse"] * 2
    assert (tmp_path / "turns").read_text().split() == ours_first + nccl_first + ours_first
    report = EngineReport.load(tmp_path / "report.json")
    assert report.complete and [step.label for step in report.steps] == ["decode 3", "prefill 4096"]
    assert {len(times) for step in report.steps for times in step.times_ms.values()} == {2}


def test_an_moe_model_runs_with_tensor_or_expert_parallelism(tmp_path):
    def launch(name, contender):
        load = lineup.Load(models.find_model(name, tmp_path), 4, [32], 64, 1)
        command, variables = lineup.ENGINES["vllm"].launch(contender, load)
        return {*command, *(f"{name}={value}" for name, value in variables.items())}

    ours, triton = {"SYMFUSE_VLLM=1"}, "--moe-backend=triton"
    by_tensor = {"--tensor-parallel-size=4", "--kv-cache-memory-bytes=4096", triton}
    by_expert = {"--data-parallel-size=4", "--kv-cache-memory-bytes=16384"}
    by_expert.add("--enable-expert-parallel")
    assert launch("moe", "symfuse") & (ours | by_tensor | by_expert) == ours | by_tensor
    assert launch("moe:ep", "symfuse") & (ours | by_tensor | by_expert) == ours | by_expert
    assert triton in launch("moe", "nccl") - launch("moe", "own") - launch("deep", "nccl")


def test_a_decode_step_is_timed_while_the_whole_batch_runs():
    def batch(tokens):
        """Two sequences join 24 steps late. A step takes 3 ms, or 50 while the batch fills."""
        ends = [*accumulate([50] * 28 + [3] * (tokens - 4) + [1] * 24, initial=0)]
        counts = [*range(1, tokens, 8), tokens]
        return [[Arrival(ends[late + n], n) for n in counts] for late in (0, 0, 0, 24, 24)]

    assert pace(batch(109)) == 3
    with pytest.raises(EngineError, match=r"batch of 5 ran together for too few steps.*raise -n"):
        pace(batch(30))


def test_an_error_in_an_engines_stream_is_reported(tmp_path):
    command = [sys.executable, "-c", SERVER, "failing", tmp_path / "turns"]
    with Engine(command, {}, tmp_path / "log", ranks=1, timeout=60) as engine:
        engine.wait_until_ready()
        with pytest.raises(EngineError, match=r"failed in POST /v1/completions: .*the engine died"):
            next(lineup.ENGINES["vllm"].ask(engine, [[1]], 9))


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("print('no GPU'); exit(3)", "ended with status 3 before it was ready\n.*\nno GPU"),
        ("import time; time.sleep(600)", "was not ready within 0.5 s"),
    ],
)
def test_an_engine_that_does_not_start_is_reported_and_ended(tmp_path, program, message):
    timeout = 0.5 if "sleep" in program else 60
    engine = Engine([sys.executable, "-c", program], {}, tmp_path / "log", ranks=1, timeout=timeout)
    with engine, pytest.raises(EngineError, match=message):
        engine.wait_until_ready()
    assert engine.process.returncode is not None


def test_a_report_of_version_1_gives_its_verdicts(capsys, tmp_path):
    status, output = bench(capsys, "--load", SAVED, "--plot", tmp_path / "plot.png")
    rows = [" ".join(line.split()) for line in output.splitlines() if line.startswith(" ")]
    assert status == 0 and (tmp_path / "plot.png").stat().st_size
    assert rows == [
        "decode 1 3.000 +-0.050 4.000 +-0.050 3.600 +-0.050 2.500 +-0.050 67% 16.7% less than own",
        "decode 32 5.000 +-0.050 4.000 +-0.050 4.500 +-0.050 4.000 +-0.050 - 25.0% MORE than nccl",
        "prefill 512 9.000 +-1.000 10.000 +-1.000 10.500 +-1.000 6.000 +-1.000 25% level with nccl",
    ]


def test_a_damaged_report_is_named(capsys, tmp_path):
    data = json.loads(SAVED.read_text())
    data["steps"][0]["times_ms"]["nccl"] = []
    (path := tmp_path / "report.json").write_text(json.dumps(data))
    status, output = bench(capsys, "--load", path)
    assert status == 2 and f"{path} is damaged" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("engine", "--ranks 2 or more"),
        ("engine all-reduce --ranks 2", "engine runs alone"),
        ("engine --ranks 2 --hidden 64", "takes only"),
        ("engine --ranks 2 -n 8", "give -n 16 or more"),
        ("engine --ranks 2 --peers gloo", "peers are nccl, own, limit, not gloo"),
        ("engine --ranks 2 --model nowhere", "folder with a language model's config.json"),
        ("engine --ranks 2 --model deep:ep", "is for a model with experts, and deep has none"),
        ("engine --ranks 2 --model moe:ep --engine sglang", "with --engine vllm only"),
        ("all-reduce --rounds 3", "are for engine"),
        ("all-reduce --peers limit", "are for engine"),
        (f"--load {SAVED} {SAVED.with_name('test_bench_v1.json')}", "cannot be shown together"),
    ],
    ids=range(11),
)
def test_bad_flags(capsys, arguments, message, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    status, output = bench(capsys, *arguments.split())
    assert status == 2 and message in output
