import itertools
from contextlib import ExitStack

import pytest

from engine_tests.vllm import models
from engine_tests.vllm.servers import Server

_numbers = itertools.count()


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return lambda name: models.save(name, folder)


@pytest.fixture
def start(model_folder, tmp_path):
    """Start a server that ends with the test. Several get ready side by side."""
    with ExitStack() as servers:

        def start(model="dense", **settings):
            log = tmp_path / f"{next(_numbers)}.log"
            return servers.enter_context(Server(model_folder(model), log, **settings))

        yield start
