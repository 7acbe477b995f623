"""Saving a report as JSON with a format and a version, and reading it again."""

import json
import os
from dataclasses import fields
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

_T = TypeVar("_T")
_S = TypeVar("_S", bound="Stored")


class Stored:
    FORMAT: ClassVar[str]
    VERSION: ClassVar[int] = 1

    def save(self, path: str | Path) -> None:
        """Replace the file in one step, so that a killed run leaves a whole one."""
        head = {"format": self.FORMAT, "version": self.VERSION}
        text = json.dumps(head | vars(self), default=vars, indent=1)
        target = Path(path)
        if target.is_symlink() or (target.exists() and not target.is_file()):  # as /dev/stdout
            target.write_text(text + "\n")
            return
        partial = target.with_name(f"{target.name}.{os.getpid()}.partial")
        partial.write_text(text + "\n")
        partial.replace(target)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        return load(path, cls)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        raise NotImplementedError


def load(path: str | Path, *kinds: type[_S]) -> _S:
    try:
        data = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    name = data.get("format") if isinstance(data, dict) else None
    if (kind := next((kind for kind in kinds if name == kind.FORMAT), None)) is None:
        raise ValueError(f"{path} is not a report of `symfuse bench`")
    if data.get("version") != kind.VERSION:
        raise ValueError(
            f"{path} has format version {data.get('version')!r}, "
            f"and this symfuse reads version {kind.VERSION}"
        )
    try:
        return kind.from_json(data)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from None


def build(kind: type[_T], data: dict[str, Any]) -> _T:
    """Unknown fields are ignored: adding one needs no new version."""
    return kind(**{field.name: data[field.name] for field in fields(kind)})  # type: ignore[arg-type]
