"""Starting `sglang serve` on loopback, and calling it."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import requests

from engine_tests.machine import GPUS, ON_GPU, machine_variables
from symfuse.bench.engine.process import free_port
from symfuse.launchers.mps import private_mps

FATAL_POSITION = 40
"""Healthy requests are shorter."""
STEP_TIMEOUT = 5

_OFFLINE = {
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "SGLANG_HOST_IP": "127.0.0.1",
}
_ON_THE_CPU = {
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "SGLANG_CPU_OMP_THREADS_BIND": "0|0|0|0",  # It needs an entry for each rank.
    "SGLANG_NCCL_SO_PATH": os.devnull,  # If NCCL loads, SGLang uses it even on the CPU.
    "SGLANG_USE_CPU_ENGINE": "1",
    "TORCHDYNAMO_DISABLE": "1",  # Compiling SGLang's small helpers takes longer than a test.
}


class Engine:
    def __init__(self, process, folder, port):
        self.process, self.folder, self._url = process, folder, f"http://127.0.0.1:{port}"

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    @property
    def reports(self):
        """Each rank's, on its tensor-parallel group, after its latest step."""
        return [json.loads(path.read_text()) for path in sorted(self.folder.glob("report-*"))]

    def wait_until_ready(self):
        while "ready to roll" not in self.log:
            assert self.process.poll() is None, self.log
            time.sleep(0.2)

    def post(self, route, **body):
        with requests.Session() as session:
            session.trust_env = False  # No proxy.
            return session.post(self._url + route, json=body, timeout=120, stream=True)

    def generate(self, prompt, tokens):
        """Greedy. Each token comes with the log-probabilities of the five likeliest."""
        response = self.post("/generate", **self._request(prompt, tokens))
        assert response.ok, response.text
        steps = response.json()["meta_info"]["output_top_logprobs"]
        tops = [{token: value for value, token, _ in step} for step in steps]
        return [*zip(response.json()["output_ids"], tops, strict=True)]

    def stream(self, prompt, tokens, **options):
        return self.events("/generate", **self._request(prompt, tokens), **options)

    def events(self, route, **body):
        """Each one, until the server has finished or gone."""
        with suppress(requests.exceptions.ChunkedEncodingError, requests.ConnectionError):
            response = self.post(route, **body, stream=True)
            for line in response.iter_lines(chunk_size=None):
                if line.startswith(b"data: {"):
                    yield json.loads(line.removeprefix(b"data: "))

    def _request(self, prompt, tokens):
        sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
        tops = {"return_logprob": True, "top_logprobs_num": 5}
        return {"input_ids": prompt, "sampling_params": sampling, **tops}


@contextmanager
def start(model, folder, *arguments, plugin=True, tp=2, stages=1, spawn=False, **orders):
    """`orders` are for `meddling.install`.

    Importing SGLang is most of a start on the CPU, so there it forks unless told to `spawn`.
    """
    port = free_port("127.0.0.1")
    environment = os.environ | _OFFLINE
    environment |= {
        "ENGINE_TEST_ORDERS": json.dumps({"folder": str(folder), **orders}),
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/store",
        "SYMFUSE_SGLANG": "1" if plugin else "",
        "SYMFUSE_STEP_TIMEOUT": str(STEP_TIMEOUT),
    }
    command = [sys.executable, "-m", "engine_tests.sglang.launch", "serve", "--model-path", model]
    command += ["--host", "127.0.0.1", "--port", port, "--nccl-port", free_port("127.0.0.1")]
    command += ["--tp-size", tp, "--pp-size", stages]
    command += ["--skip-tokenizer-init", "--max-total-tokens", 2048, "--max-running-requests", 8]
    if ON_GPU:
        environment |= machine_variables(tp * stages)
        command += ["--cuda-graph-max-bs-prefill", 48, "--mem-fraction-static", 0.99]
        command += ["--disable-custom-all-reduce"] * (tp * stages > GPUS)
    else:
        environment |= _ON_THE_CPU | {"ENGINE_TEST_FORK": "" if spawn else "1"}
        command += ["--device", "cpu", "--attention-backend", "torch_native"]
    mps = private_mps() if 0 < GPUS < tp * stages else nullcontext({})
    with mps as sharing, (folder / "log").open("w") as log:
        process = subprocess.Popen(
            [*map(str, command), *arguments],
            cwd=Path(__file__).parents[2],
            env=environment | sharing,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            yield Engine(process, folder, port)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@contextmanager
def serve(*arguments, **options):
    with start(*arguments, **options) as engine:
        engine.wait_until_ready()
        yield engine
