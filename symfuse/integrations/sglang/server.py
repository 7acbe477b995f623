"""The plugin's state in one of SGLang's processes."""

import logging
from typing import Any

import sglang

from symfuse.api.context import Context
from symfuse.integrations.serving.server import Server
from symfuse.runtime.errors import PeerTimeoutError, SymfuseError


class _Server(Server):
    def fault(self) -> SymfuseError | None:
        """A death counts even if no kernel has met it: SGLang's ranks mostly wait in Gloo."""
        try:
            self.raise_if_failed()
        except SymfuseError as error:
            return error
        for ctx in self._contexts:
            if dead := ctx._executor.find_dead():
                return PeerTimeoutError(f"rank {dead[0]} died")
        return None


server = _Server(f"SGLang {sglang.__version__}", logging.getLogger(__package__))


def context_of(group: Any) -> Context | None:
    return getattr(group, "symfuse_context", None)
