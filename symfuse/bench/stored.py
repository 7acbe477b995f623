"""Saving a report as JSON with a format and a version, and reading it again.

A field whose default is None is optional: it is left out while it is None, and a file from before
it existed still loads. Unknown fields are ignored. So adding such a field needs no new version.
"""

import contextlib
import json
import math
import os
import reprlib
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, ClassVar, Self, TypeVar, get_args, get_origin

_S = TypeVar("_S", bound="Stored")


class Stored:
    FORMAT: ClassVar[str]
    VERSION: ClassVar[int] = 1

    def save(self, path: str | Path) -> None:
        """Replace the file in one step, so that a killed run leaves a whole one."""
        head = {"format": self.FORMAT, "version": self.VERSION}
        text = json.dumps(head | _fields(self), default=_fields, indent=1)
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


def load(path: str | Path, *kinds: type[_S]) -> _S:
    try:
        data = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON, as --json writes it: {error}") from None
    name = data.get("format") if isinstance(data, dict) else None
    if (kind := next((kind for kind in kinds if name == kind.FORMAT), None)) is None:
        raise ValueError(f"{path} is not a report of `symfuse bench`")
    if data.get("version") != kind.VERSION:
        raise ValueError(
            f"{path} has format version {data.get('version')!r}, "
            f"and this symfuse reads version {kind.VERSION}"
        )
    try:
        return _read(kind, data, "report")
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def _fields(record: Any) -> dict[str, Any]:
    pairs = ((field, getattr(record, field.name)) for field in fields(record))
    return {field.name: value for field, value in pairs if not (value is field.default is None)}


def _read(kind: Any, value: Any, where: str) -> Any:
    """`value` as the annotation `kind` describes it."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin is UnionType:
        for part in parts:
            with contextlib.suppress(ValueError):
                return _read(part, value, where)
    elif origin is list and isinstance(value, list):
        return [_read(parts[0], item, f"{where}[{index}]") for index, item in enumerate(value)]
    elif origin is dict and isinstance(value, dict):
        return {key: _read(parts[1], item, f"{where}.{key}") for key, item in value.items()}
    elif is_dataclass(kind) and isinstance(value, dict):
        return _record(kind, value, where)
    elif kind in (int, float) and type(value) in (int, float):
        if math.isfinite(value) and kind(value) == value:  # other tools write 8 as 8.0, and back
            return kind(value)
    elif type(value) is kind:
        return value
    raise ValueError(f"{where} cannot be {reprlib.repr(value)}")


def _record(kind: Any, data: dict[str, Any], where: str) -> Any:
    values = {}
    for field in fields(kind):
        if field.name in data:
            values[field.name] = _read(field.type, data[field.name], f"{where}.{field.name}")
        elif field.default is not None:
            raise ValueError(f"{where} has no {field.name}")
    try:
        return kind(**values)
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None
