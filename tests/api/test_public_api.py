"""The public names, signatures and flags. A line may be added, or gain an optional keyword."""

import dataclasses
import enum
import importlib
import inspect
from pathlib import Path

from symfuse import cli

MODULES = "symfuse", "symfuse.autograd", "symfuse.device"
MODULES += "symfuse.integrations.aiter", "symfuse.integrations.inductor"


def parameters(function):
    signature = inspect.signature(getattr(function, "fn", function))  # `fn` is a kernel's source.
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(inspect.Signature(bare))


def members(name, kind):
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value}" for member in kind)
    elif issubclass(kind, Exception):
        yield f"{name} < {kind.__base__.__name__}"
    elif issubclass(kind, tuple):
        yield f"{name}{parameters(kind)}"
    else:
        fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
        hidden = any(field.name.startswith("_") for field in fields)
        yield name if hidden else f"{name}{parameters(kind)}"
        for member in dir(kind):
            value = getattr(kind, member)
            if member[0] != "_" and getattr(value, "__module__", "").startswith("symfuse"):
                yield f"{name}.{member}{parameters(value)}"


def names():
    for module in map(importlib.import_module, MODULES):
        for short in module.__all__:
            name, value = f"{module.__name__}.{short}", getattr(module, short)
            if inspect.isclass(value):
                yield from members(name, value)
            else:
                yield name + (parameters(value) if callable(value) else "")


def flags():
    for command, parser in cli.make_parser()._actions[-1].choices.items():
        yield from (f"symfuse {command} {flag}" for flag in parser._option_string_actions)


def test_the_public_interface_is_as_listed():
    listed = Path(__file__).with_suffix(".txt").read_text().splitlines()
    assert sorted([*names(), *flags()]) == listed
