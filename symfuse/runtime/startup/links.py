"""The links between a node's GPUs, and the bandwidth that they leave a collective.

Each rank asks the driver about its own GPU alone, since it may see no other. The rest follows from
all ranks' answers, so they agree on it.
"""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, wait
from functools import cache
from typing import Any, NamedTuple

import torch

from symfuse.runtime.faults.blocking import in_background
from symfuse.runtime.startup import smi
from symfuse.runtime.startup.smi import Ports

_PATIENCE = 2.0  # Seconds.


class Link(NamedTuple):
    kind: str
    gbps: float
    """One way. A GPU's peers share its NVSwitch or PCIe link, but each has its own direct one."""

    @property
    def is_shared(self) -> bool:
        return self.kind in ("NVSwitch", "PCIe")


class Links(NamedTuple):
    kinds: str
    """Such as "NVLink and PCIe"."""
    gbps: float
    """What the slowest rank can send in all, while all ranks send equally to all their peers."""


@cache
def ask(device: torch.device) -> Future[Ports]:
    """Once in a process, and in the background, since a driver may be slow to answer."""
    return in_background(lambda: smi.ports_of(device), "symfuse-links")


def answer(question: Future[Ports]) -> Ports | None:
    """None if the library is absent, refuses or is late. The data sheet then serves."""
    is_known = wait([question], _PATIENCE).done and not question.exception()
    return question.result() if is_known else None


def link_between(source: Ports, target: Ports) -> Link:
    if source.switch_gbps and target.switch_gbps:
        return Link("NVSwitch", min(source.switch_gbps, target.switch_gbps))
    if target.address in source.direct_gbps:
        return Link(source.direct_kind, source.direct_gbps[target.address])
    return Link("PCIe", min(source.pcie_gbps, target.pcie_gbps))


def links_among(answers: Sequence[Any]) -> Links | None:
    """From each rank's `answer`, as JSON has carried it. None unless they tell it all."""
    if None in answers:
        return None
    ranks = [Ports(*fields) for fields in answers]
    # The time that each port takes while every rank sends a unit to each peer:
    loads: defaultdict[tuple[str, str], float] = defaultdict(float)
    kinds = set()
    for source in ranks:
        for target in (other for other in ranks if other.address != source.address):
            if not (link := link_between(source, target)).gbps:
                return None
            port = link.kind if link.is_shared else target.address
            loads[source.address, port] += 1 / link.gbps
            kinds.add(link.kind)
    if not loads:
        return None
    return Links(" and ".join(sorted(kinds)), round((len(ranks) - 1) / max(loads.values()), 1))
