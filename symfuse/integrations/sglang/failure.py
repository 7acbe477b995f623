"""After a fault: name it in the log, fail the requests with it, and end the server."""

import os
import signal
import threading
import time
from http import HTTPStatus
from typing import Any

from sglang.srt.managers.io_struct import AbortReq
from sglang.srt.runtime_context import get_parallel

from symfuse.integrations.sglang.hooks import Hooks, Original
from symfuse.integrations.sglang.server import server
from symfuse.integrations.sglang.steps import SCHEDULER
from symfuse.runtime.errors import SymfuseError
from symfuse.runtime.threads import Helper

hooks = Hooks()

_PERIOD = 0.25
_DYING = 0.05  # Seconds. A process's sockets may close before it is seen to be dead.
_DELIVERY = 1.0  # Seconds. SGLang answers nobody once any rank has told it of an exception.
_socket = threading.Lock()


@hooks.around(f"{SCHEDULER}.run_event_loop")
def _serve(original: Original, self: Any) -> None:
    server.meet(get_parallel().world_group.cpu_group)
    done = threading.Event()
    Helper(target=_watch, args=(self, done), name="symfuse-sglang", daemon=True).start()
    try:
        original(self)
    except Exception as error:
        done.set()
        time.sleep(_DYING)
        fault = error if isinstance(error, SymfuseError) else server.fault()
        server.abandon(fault or error)
        if fault:
            _report(self, fault)
        raise
    finally:
        done.set()


def _watch(scheduler: Any, done: threading.Event) -> None:
    """The loop may never come to its check. SGLang's own gather of the logits waits for ever."""
    while not done.wait(_PERIOD):
        if server.fault() and not done.wait(_PERIOD) and (fault := server.fault()):
            _report(scheduler, fault)
            os.kill(os.getppid(), signal.SIGQUIT)  # As SGLang does after an exception.
            return


def _report(scheduler: Any, fault: SymfuseError) -> None:
    server.log_fault(fault)
    message = f"{type(fault).__name__}: {fault}".partition("\n")[0].rstrip(":")
    reason = {"type": "abort", "status_code": HTTPStatus.INTERNAL_SERVER_ERROR, "message": message}
    latest = getattr(scheduler.cur_batch_for_debug, "reqs", ())
    with _socket:
        for request in {*scheduler.collect_inflight_reqs(), *latest, *scheduler.waiting_queue}:
            abort = AbortReq(rid=request.rid, finished_reason=reason)
            scheduler.send_abort_output(abort, request)
    time.sleep(_DELIVERY)
