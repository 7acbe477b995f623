"""Runs each test that takes `ctx` or `new_context` on every rank. See this package's docstring."""

import inspect
import os

import pytest

from multigpu_tests import rank
from multigpu_tests.pool import Pool

USUAL_SIZES = (1, 2, 3, 4, 8)
RANK_FIXTURES = {"ctx", "new_context"}


class World:
    """Keeps the pool's first processes in a process group of the size that the test wants."""

    def __init__(self, config, tmp_path_factory):
        self._pool = Pool()
        self._size = 0
        self._options = config.getoption("device"), config.getoption("programs")
        self._tmp_path_factory = tmp_path_factory

    def run(self, size, test, arguments, victim=None):
        try:
            if size != self._size:
                self.leave()
                self._size = size
                store = str(self._tmp_path_factory.mktemp("world") / "store")
                self._check(self._pool.call(size, rank.join, size, store, *self._options))
            outcomes = self._pool.call(size, rank.run, test, arguments, on_failure=rank.abandon)
        except BaseException:
            self.stop()
            raise
        statuses = {outcome.status for outcome in outcomes.values()}
        if statuses & {"died", "hung"}:
            self.stop()
        elif statuses != {"passed"}:
            self.leave()  # the ranks may be out of step
        if victim is not None and outcomes[victim].status == "died":
            del outcomes[victim]
        self._check(outcomes)

    def leave(self):
        outcomes = self._pool.call(self._size, rank.leave)
        self._size = 0
        if any(outcome.status != "passed" for outcome in outcomes.values()):
            self.stop()

    def stop(self):
        self._pool.stop()
        self._size = 0

    @staticmethod
    def _check(outcomes):
        ranks_by_outcome = {}
        for index, outcome in outcomes.items():
            ranks_by_outcome.setdefault(outcome, []).append(index)
        problems = [
            f"rank {', '.join(map(str, sorted(ranks)))} {status}: {detail}"
            for (status, detail), ranks in ranks_by_outcome.items()
            if status not in ("passed", "skipped")
        ]
        if problems:
            pytest.fail("\n".join(problems[:3]), pytrace=False)
        for status, detail in ranks_by_outcome:
            if status == "skipped":
                pytest.skip(detail)


@pytest.fixture(scope="session")
def world(pytestconfig, tmp_path_factory):
    world = World(pytestconfig, tmp_path_factory)
    yield world
    world.leave()
    world.stop()


@pytest.fixture
def ctx(world, world_size):
    """A context that tests share. Each rank puts its own in place of this."""


@pytest.fixture
def new_context(world, world_size):
    """Makes contexts that last for one test. Each rank puts its own in place of this."""


def pytest_generate_tests(metafunc):
    # Marks on parameters cannot be seen yet, so make every size and drop most of them below.
    if RANK_FIXTURES.intersection(metafunc.fixturenames):
        sizes = metafunc.config.getoption("ranks") or range(1, 9)
        metafunc.parametrize("world_size", sizes, ids="{}ranks".format)


def pytest_collection_modifyitems(config, items):
    def size_of(item):
        on_ranks = RANK_FIXTURES.intersection(getattr(item, "fixturenames", ()))
        return item.callspec.params["world_size"] if on_ranks else 0

    def is_wanted(item):
        mark = item.get_closest_marker("ranks")
        sizes = mark.args if mark else config.getoption("ranks") or USUAL_SIZES
        return size_of(item) in (0, *sizes)

    items[:] = sorted(filter(is_wanted, items), key=size_of)  # each world is then made once


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    values = pyfuncitem.funcargs
    if not RANK_FIXTURES.intersection(values):
        return None
    kills = pyfuncitem.get_closest_marker("kills_rank")
    if kills and "CUDA_MPS_PIPE_DIRECTORY" in os.environ:
        pytest.skip("a client that dies in mid-kernel can take the MPS server with it")
    test = pyfuncitem.function
    arguments = {name: values[name] for name in inspect.signature(test).parameters}
    values["world"].run(values["world_size"], test, arguments, kills.args[0] if kills else None)
    return True
