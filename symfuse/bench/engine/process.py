"""An engine's server, as a process of its own on loopback."""

import json
import os
import random
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse
from pathlib import Path
from typing import Any

from symfuse.launchers.agent import loopback
from symfuse.launchers.mps import private_mps
from symfuse.launchers.run import environment_for, start_tied

# Unless they are told, the engines' own sockets take the address of the default route.
_HOST_VARIABLES = ("VLLM_HOST_IP", "SGLANG_HOST_IP")
_SECONDS_TO_END = 20
_LINES_SHOWN = 40
# An engine binds its port after a long start, in which any socket could get one of the kernel's.
_PORTS = range(10000, 15000)


class EngineError(ChildProcessError):
    pass


def free_port(host: str) -> int:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in random.SystemRandom().sample(_PORTS, 100):
        with suppress(OSError), socket.create_server((host, port), family=family):
            return port
    raise EngineError(f"found no free port on {host} from {_PORTS[0]} to {_PORTS[-1]}")


class Engine:
    """`command` gets `--host` and `--port`. No request or start-up takes more than `timeout`."""

    def __init__(
        self,
        command: Sequence[str],
        variables: Mapping[str, str],
        log: Path,
        *,
        ranks: int,
        timeout: float,
        mps: bool = False,
    ) -> None:
        self._log, self._timeout, self._started = log, timeout, time.monotonic()
        self._host = loopback()
        self._port = free_port(self._host)
        with ExitStack() as stack, log.open("w") as output:
            # A daemon of its own: under one, two engines' waiting kernels could starve each other.
            sharing = stack.enter_context(private_mps()) if mps else {}
            hosts = dict.fromkeys(_HOST_VARIABLES, self._host)
            self.process = start_tied(
                [*command, "--host", self._host, "--port", str(self._port)],
                environment_for(ranks) | sharing | hosts | dict(variables),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
            stack.callback(self._stop)
            self.close = stack.pop_all().close

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def wait_until_ready(self) -> None:
        while self.process.poll() is None:
            with suppress(EngineError), self.request("GET", "/health"):
                return
            if time.monotonic() > self._started + self._timeout:
                raise self._error(f"was not ready within {self._timeout:g} s")
            time.sleep(0.2)
        raise self._error(f"ended with status {self.process.returncode} before it was ready")

    def post(self, path: str, **body: object) -> Any:
        with self.request("POST", path, body) as response:
            return json.loads(response.read() or "null")

    def events(self, path: str, **body: object) -> Iterator[Any]:
        """The answer's server-sent events, as they arrive."""
        with self.request("POST", path, body | {"stream": True}) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    if "error" in (event := json.loads(line.removeprefix(b"data: "))):
                        raise HTTPException(event["error"])
                    yield event

    @contextmanager
    def request(self, method: str, path: str, body: object = None) -> Iterator[HTTPResponse]:
        connection = HTTPConnection(self._host, self._port, timeout=self._timeout)
        try:
            data = None if body is None else json.dumps(body)
            connection.request(method, path, data, {"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status != 200:
                raise HTTPException(f"{response.status} {response.read().decode(errors='replace')}")
            yield response
        except (OSError, HTTPException) as error:
            raise self._error(f"failed in {method} {path}: {error}") from None
        finally:
            connection.close()

    def _error(self, what: str) -> EngineError:
        end = "\n".join(self.log.splitlines()[-_LINES_SHOWN:])
        return EngineError(f"the engine {what}\nThe end of its log, {self._log}:\n{end}")

    def _stop(self) -> None:
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_SECONDS_TO_END)
        with suppress(ProcessLookupError):  # Its workers too.
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
