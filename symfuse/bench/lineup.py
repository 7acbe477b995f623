"""Who takes part in a run, and what they share."""

import contextlib
import datetime
import functools
import importlib.metadata
import os
from collections.abc import Callable

import torch
import torch.distributed as dist

import symfuse
from symfuse.api.operations import algorithms_of
from symfuse.bench.backend import Backend
from symfuse.bench.contender import Contender, Ours
from symfuse.bench.options import DECODE_STEP, MATMULS, PEERS, TABLES, Options
from symfuse.bench.peers import flashinfer, nccl, symmetric
from symfuse.bench.peers.distributed import Distributed
from symfuse.bench.peers.matmuls import BareGemm
from symfuse.bench.peers.pytorch import PyTorch
from symfuse.bench.report import Report
from symfuse.bench.team import Team, UnavailableError

_MIB = 2**20


class Lineup:
    """Starts each thing when a contender first needs it. `cleanup` ends them all."""

    def __init__(
        self,
        options: Options,
        team: Team,
        arena_bytes: int,
        report: Report,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._options, self._team, self._arena_bytes = options, team, arena_bytes
        self._report, self._cleanup = report, cleanup

    def entries(self) -> dict[str, Callable[[], Contender]]:
        """Each contender's name and how to start it, in running order."""
        options = self._options
        matmuls = [operation in MATMULS for operation in options.operations]
        algorithms: list[str | None] = [options.algorithm]
        if options.tuning or options.algorithm == "all":
            own = algorithms_of(*(TABLES[name] for name in options.operations if name in TABLES))
            algorithms = [*own] if options.tuning else [None, *own]
        entries: dict[str, Callable[[], Contender]] = {}
        # The GEMMs gain nothing from the heap.
        for placement in ("ordinary",) if all(matmuls) else ("heap", "ordinary"):
            for algorithm in algorithms:
                name = "/".join(filter(None, ["symfuse", placement, algorithm]))
                entries[name] = functools.partial(self._ours, placement, algorithm)
        if options.backend or DECODE_STEP in options.operations:
            entries = {"symfuse/backend": functools.partial(self._backend, fusion=False)}
        if DECODE_STEP in options.operations:
            entries["symfuse/fusion"] = functools.partial(self._backend, fusion=True)

        peers = {
            "pytorch": lambda: PyTorch(self._ordinary),
            "bare-gemm": lambda: BareGemm(self._ordinary),
            "gloo": self._gloo,
            "nccl": lambda: Distributed(self._team, self._communicators, self._ordinary),
            "torch-symm": lambda: symmetric.Direct(self._memory),
            "torch-symm/ordinary": lambda: symmetric.Staged(self._memory, self._ordinary),
            "nccl-registered": self._nccl_registered,
            "flashinfer": self._flashinfer,
        }
        usual = [peer for peer in PEERS if not (peer == "gloo" and self._team.on_gpu)]
        if "shared-expert" not in options.operations:
            usual.remove("pytorch")
        if not any(matmuls):
            usual.remove("bare-gemm")
        wanted = usual if options.peers is None else options.peers
        return entries | {name: peers[name] for name in peers if name.split("/")[0] in wanted}

    def _ours(self, placement: str, algorithm: str | None) -> Contender:
        return Ours(self._ctx, self._heap if placement == "heap" else self._ordinary, algorithm)

    def _backend(self, fusion: bool) -> Contender:
        return Backend(self._team, self._group, self._ordinary, fusion)

    def _gloo(self) -> Contender:
        if self._team.on_gpu:
            raise UnavailableError("it is compared on the CPU only")
        return Distributed(self._team, {"default": self._team.group}, self._ordinary)

    def _nccl_registered(self) -> Contender:
        groups = self._communicators
        arena = nccl.registered(self._team, groups, self._arena_bytes, self._cleanup)
        return Distributed(self._team, groups, arena)

    def _flashinfer(self) -> Contender:
        self._need_gpu()
        contender = flashinfer.FlashInfer(self._team, self._options, self._ordinary, self._cleanup)
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            self._report.software["flashinfer"] = importlib.metadata.version("flashinfer-python")
        return contender

    @functools.cached_property
    def _ctx(self) -> symfuse.Context:
        # Never below the default, so that the workspace is the one that users get.
        heap_size = max(256 * _MIB, self._arena_bytes + 128 * _MIB)
        # Half, so that a wait fails with symfuse's own message before the run's deadline ends it.
        timeout = self._options.timeout / 2
        ctx = symfuse.Context(heap_size=heap_size, device=self._team.device, timeout=timeout)
        self._cleanup.callback(ctx.close)
        return ctx

    @functools.cached_property
    def _group(self) -> dist.ProcessGroup:
        timeout = datetime.timedelta(seconds=self._options.timeout / 2)
        group = dist.new_group(backend="symfuse", timeout=timeout)
        self._cleanup.callback(dist.destroy_process_group, group)
        return group

    @functools.cached_property
    def _heap(self) -> torch.Tensor:
        return self._ctx.empty((self._arena_bytes,), dtype=torch.uint8)

    @functools.cached_property
    def _ordinary(self) -> torch.Tensor:
        return torch.empty(self._arena_bytes, dtype=torch.uint8, device=self._team.device)

    @functools.cached_property
    def _communicators(self) -> nccl.Groups:
        self._need_gpu()
        self._export(nccl.environment(self._team), "NCCL_")
        self._report.software["nccl"] = ".".join(map(str, nccl.version()))
        return nccl.communicators(self._team, self._cleanup)

    @functools.cached_property
    def _memory(self) -> symmetric.Memory:
        self._need_gpu()
        self._export(symmetric.environment(self._team), "TORCH_SYMM")
        return symmetric.Memory(self._team, self._arena_bytes)

    def _need_gpu(self) -> None:
        if not self._team.on_gpu:
            raise UnavailableError("it needs a GPU")

    def _export(self, variables: dict[str, str], prefix: str) -> None:
        """Set those that the user has not, and record all that steer this peer."""
        for name, value in variables.items():
            os.environ.setdefault(name, value)
        steering = {name: os.environ[name] for name in os.environ if name.startswith(prefix)}
        self._report.environment.update(sorted(steering.items()))
