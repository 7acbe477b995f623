"""Tuning tables: which algorithm `symfuse tune` found fastest, by operation and size."""

import json
import logging
import os
import re
import warnings
from collections.abc import Collection
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

FORMAT = "symfuse-tuning"
VERSION = 2

Choices = dict[str, list[tuple[int, str]]]
"""`"<operation>/heap"` or `"<operation>/ordinary"` -> ascending `(from_bytes, algorithm)`.

Version 2 adds `"<operation>/library"`, whose steps name `OURS` or `NCCL`, whichever was faster.
"""
LIBRARY, OURS, NCCL = "library", "symfuse", "nccl"

_logger = logging.getLogger("symfuse")


def path_for(hardware: str, world_size: int) -> Path:
    folder = os.environ.get("SYMFUSE_TUNING_DIR") or os.path.expanduser("~/.cache/symfuse")
    name = re.sub(r"[^a-z0-9]+", "-", hardware.lower()).strip("-")
    return Path(folder, f"{name}.world-{world_size}.json")


def _header(hardware: str, world_size: int) -> dict[str, object]:
    return {"format": FORMAT, "version": VERSION, "hardware": hardware, "world_size": world_size}


def save(hardware: str, world_size: int, choices: Choices) -> Path:
    path = path_for(hardware, world_size)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}.tmp")
    draft.write_text(json.dumps({**_header(hardware, world_size), "choices": choices}, indent=1))
    return draft.replace(path)


def load(hardware: str, world_size: int, algorithms: Collection[str]) -> Choices:
    """The stored choices. None if there is no table, or (with a warning) no usable one."""
    path = path_for(hardware, world_size)
    try:
        return _parse(json.loads(path.read_bytes()), _header(hardware, world_size), algorithms)
    except FileNotFoundError:
        if world_size > 1:  # A single rank has nothing to gain from one.
            _say_whose(path, hardware, world_size)
        return {}
    except (OSError, ValueError) as error:
        warnings.warn(
            f"ignoring the tuning table {path}: {error}. The defaults apply; "
            "`symfuse tune` writes a new table.",
            stacklevel=2,
        )
        return {}


@cache  # Once in a process.
def _say_whose(path: Path, hardware: str, world_size: int) -> None:
    """A user who has tuned should learn that none of the tables applies."""
    others = sorted(other.stem for other in path.parent.glob("*.world-*.json"))
    if others:
        _logger.warning(
            "symfuse: no tuning table in %s is for %d ranks on %s, so the defaults apply. It has "
            "%s; `symfuse tune` with these ranks and GPUs adds one",
            *(path.parent, world_size, hardware, ", ".join(others)),
        )


def _parse(table: Any, header: dict[str, object], algorithms: Collection[str]) -> Choices:
    if not isinstance(table, dict) or not isinstance(table.get("choices"), dict):
        raise ValueError("it has no choices")
    if table.get("version") == 1:  # It only lacks the comparison with NCCL.
        table["version"] = VERSION
    for field, expected in header.items():
        if table.get(field) != expected:
            raise ValueError(f"its {field} is {table.get(field)!r}, not {expected!r}")
    for key, steps in table["choices"].items():
        if not _well_formed(steps, (OURS, NCCL) if key.endswith(f"/{LIBRARY}") else algorithms):
            raise ValueError(f"{key} is not a list of ascending [bytes, algorithm] pairs")
    return {key: [tuple(step) for step in steps] for key, steps in table["choices"].items()}


def _well_formed(steps: Any, algorithms: Collection[str]) -> bool:
    return (
        isinstance(steps, list)
        and all(isinstance(step, list) and len(step) == 2 for step in steps)
        and all(isinstance(start, int) and name in algorithms for start, name in steps)
        and all(low[0] < high[0] for low, high in pairwise(steps))
    )


def lookup(choices: Choices, key: str, nbytes: int) -> str | None:
    return next((name for start, name in reversed(choices.get(key, [])) if start <= nbytes), None)


def nccl_wins(choices: Choices, operation: str, nbytes: int) -> bool:
    return lookup(choices, f"{operation}/{LIBRARY}", nbytes) == NCCL
