"""Which rank this process is, read from the variables that its launcher set."""

import logging
import os
from dataclasses import dataclass, replace

from symfuse.launchers import mpi
from symfuse.launchers.marks import Launcher, Rendezvous, is_set, launchers, set_last

_UNTOLD = 0
_SIZES = range(1, 2**31)
_TORCHRUN = Launcher("torchrun", "master", "RANK", "WORLD_SIZE", ("LOCAL_RANK",))
"""Containers, job scripts and many other launchers set these too."""
_ONLY_TORCHRUNS = "TORCHELASTIC_RUN_ID"

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Placement:
    """This process's place in its job."""

    launcher: str
    rendezvous: Rendezvous
    rank: int
    world_size: int
    local_rank: int


def launched() -> bool:
    """Whether this process is a rank under some launcher."""
    return bool(_TORCHRUN.quote() or launchers())


def discover() -> Placement:
    """Find this process's placement. Without a launcher it is the only rank."""
    placement, around = _from_variables(), launchers()
    if placement.world_size == _UNTOLD:
        world_size, local_rank = mpi.size_and_local_rank(around[0])
        placement = replace(placement, world_size=world_size, local_rank=local_rank)
    if placement.world_size == 1:
        for launcher in around:
            if launcher.fewest_ranks() > 1 or (launcher is around[0] and not launcher.world_size):
                _logger.warning(
                    "symfuse: this process runs alone, though %s may have started others (%s). "
                    "If it has, set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, or use torchrun",
                    *(launcher.name, launcher.quote()),
                )
                break
    return placement


def marked_placement() -> Placement | None:
    """For a rank that has its group, and so needs neither MPI nor variables that make sense."""
    try:
        return _from_variables() if launched() else None
    except ValueError:
        return None


def read_text(variable: str, launcher: str) -> str:
    """The value of a variable that `launcher` must have set."""
    if text := os.environ.get(variable):
        return text
    raise ValueError(
        f"the environment has some of {launcher}'s variables, but {variable} is unset: "
        "set it, or unset the others"
    )


def read_integer(variable: str, launcher: str, valid: range) -> int:
    """The same, for an integer."""
    text = read_text(variable, launcher)
    if not (text.strip().isdecimal() and int(text) in valid):
        raise ValueError(f"{variable}={text!r} must be an integer from {valid[0]} to {valid[-1]}")
    return int(text)


def _from_variables() -> Placement:
    launcher = next(iter(launchers()), None)
    if not _TORCHRUN.quote():
        return _read(launcher) if launcher else Placement("python", "none", 0, 1, 0)
    if launcher is None or not is_set(launcher.rank):
        return _read(_TORCHRUN)
    ours, theirs = ("RANK", "WORLD_SIZE", _ONLY_TORCHRUNS), (launcher.rank, launcher.world_size)
    size = os.environ.get("WORLD_SIZE", "")
    if launcher.world_size:
        fits = size in ("", os.environ.get(launcher.world_size))
    else:
        fits = not size.isdecimal() or int(size) >= launcher.fewest_ranks()
    if fits and os.environ.get("RANK", "") in ("", os.environ[launcher.rank]):
        return _read_both(launcher)
    if launcher.fewest_ranks() == 1:
        return _read(_TORCHRUN)
    last = set_last(ours, theirs)
    # As from a wrapper that makes these processes part of a larger job.
    widened = is_set("LOCAL_RANK") and size.isdecimal() and int(size) > launcher.fewest_ranks()
    if last is ours or (last is None and (is_set(_ONLY_TORCHRUNS) or widened)):
        return _read(_TORCHRUN)
    # If the size fits, so may the rank of one peer, which then looks for the others elsewhere.
    if last is theirs and not fits:
        return _read(launcher)
    raise ValueError(
        f"{launcher.name} started this process with {launcher.quote()}, but it also has "
        f"{_TORCHRUN.quote()}: unset the variables that do not describe this job"
    )


def _read_both(launcher: Launcher) -> Placement:
    """Its variables and torchrun's agree, and either may lack some."""
    own = _TORCHRUN.local_ranks if is_set("RANK") else ()
    both = replace(
        launcher,
        name=_TORCHRUN.name if is_set(_ONLY_TORCHRUNS) else launcher.name,
        world_size="WORLD_SIZE" if is_set("WORLD_SIZE") else launcher.world_size,
        local_ranks=own + launcher.local_ranks,
    )
    has_master = is_set("WORLD_SIZE") and is_set("MASTER_ADDR") and is_set("MASTER_PORT")
    return _read(replace(both, rendezvous="master") if has_master else both)


def _read(launcher: Launcher) -> Placement:
    name = launcher.name
    world_size = read_integer(launcher.world_size, name, _SIZES) if launcher.world_size else _UNTOLD
    ranks = range(world_size or _SIZES[-1])
    rank = read_integer(launcher.rank, name, ranks)
    local = next(filter(is_set, launcher.local_ranks), launcher.rank)
    return Placement(name, launcher.rendezvous, rank, world_size, read_integer(local, name, ranks))
