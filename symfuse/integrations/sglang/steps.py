"""No result of a failed step leaves a scheduler.

Its loops wait for the device in many places, but results leave in two, and are on the host by then.
A fault stays once it is posted, so a check there covers every step behind them.
"""

from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any

from sglang.srt.runtime_context import get_parallel

from symfuse.integrations.serving.pipeline import Pipeline
from symfuse.integrations.sglang.hooks import Hooks, Original
from symfuse.integrations.sglang.server import server

SCHEDULER = "managers.scheduler.Scheduler"
hooks = Hooks()
_unconfirmed: deque[tuple[int, Callable[[], None]]] = deque()
"""A pipeline's steps under way, by number."""


@hooks.around("managers.scheduler_components.output_streamer.SchedulerOutputStreamer.stream_output")
@hooks.around("disaggregation.utils.MetadataBuffers.set_buf")
def _check(original: Original, *args: Any, **kwargs: Any) -> Any:
    """The way to callers, and a prefill server's way to its decode server."""
    server.raise_if_failed()
    return original(*args, **kwargs)


@hooks.around(f"{SCHEDULER}.run_batch")
def _launch(original: Original, self: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(self, batch, *args, **kwargs)
    if pipeline := _pipeline():
        _unconfirmed.append((batch.forward_iter, pipeline.step()))
    return result


@hooks.around(f"{SCHEDULER}.process_batch_result")
def _finish(original: Original, self: Any, batch: Any, result: Any) -> None:
    # Such a placeholder does not wait for the later stages, and holds no token.
    if not getattr(result, "skipped_output_comm", False):
        _confirm(batch.forward_iter)
    ran_the_model = not batch.forward_mode.is_prebuilt()
    original(self, batch, result)
    # SGLang may start without a forward pass. A server's first is its own warm-up request.
    if ran_the_model:
        # With data-parallel attention, one rank may spend long on a video while the others wait.
        server.ready(
            in_step=get_parallel().attn_dp_size == 1 or not self.model_config.is_multimodal
        )


@cache
def _pipeline() -> Pipeline | None:
    parallel = get_parallel()
    if parallel.pp_size == 1 or parallel.tp_size == 1:
        return None
    stages = parallel.pp_group
    return Pipeline(stages.cpu_group, stages.device, server.raise_if_failed, answers=0)


def _confirm(step: int) -> None:
    while _unconfirmed and _unconfirmed[0][0] <= step:
        _unconfirmed.popleft()[1]()
