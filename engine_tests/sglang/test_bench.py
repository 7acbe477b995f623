"""The request of `symfuse bench engine`."""

from itertools import product

from engine_tests.sglang.engine import serve
from symfuse.bench.engine.lineup import ENGINES


def test_the_engine_streams_as_the_benchmark_expects(model, tmp_path):
    with serve(model, tmp_path, plugin=False, tp=1) as engine:
        events = ENGINES["sglang"].ask(engine, [[1, 2], [3]], 20)
        assert sorted(events) == [*product((0, 1), (1, 9, 17, 20))]
