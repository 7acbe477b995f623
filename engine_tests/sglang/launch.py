"""`sglang serve`, with a test's support. Each process that SGLang spawns imports this again."""

import json
import multiprocessing
import os
import socket

from engine_tests.sglang import stand_ins

ORDERS = json.loads(os.environ["ENGINE_TEST_ORDERS"])

# SGLang looks for free ports on every interface.
resolve = socket.getaddrinfo
socket.getaddrinfo = lambda host, *args, **kwargs: resolve(host or "127.0.0.1", *args, **kwargs)

stand_ins.install()


def after_publish(result, *args, role, **kwargs):
    if role == "scheduler":
        from engine_tests.sglang import meddling

        meddling.install(**ORDERS)


def hook_schedulers():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register("sglang.srt.runtime_context.publish", after_publish, HookType.AFTER)


hook_schedulers()

if __name__ == "__main__":
    from sglang.cli.main import main

    if os.environ.get("ENGINE_TEST_FORK"):
        multiprocessing.set_start_method("fork")
        multiprocessing.set_start_method = lambda *args, **kwargs: None
    main()
