from importlib.util import find_spec

collect_ignore = [engine for engine in ("vllm", "sglang") if not find_spec(engine)]


def pytest_report_collectionfinish():
    return [f"{engine} is not installed, so its tests are left out" for engine in collect_ignore]
