"""PTX and AMDGCN as one kind of flow graph, whose steps know which source lines made them.

AMDGCN has instructions of their own for a release and an acquire. In PTX they qualify an access,
and here they become a step just before it and a step just after it.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path

from tests.runtime.fences.source import jit_functions, origin

ACCESSES = ("load", "store", "atomic")
"""The kinds of step that touch global memory."""


@dataclass(eq=False)
class Step:
    kind: str
    """One of `ACCESSES`, or: release, acquire, barrier, drain (a wave waits for its accesses),
    shared, call, entry (of a called function), return, jump, end, label or other."""
    text: str
    scope: str = ""
    """Either sys or gpu, or empty if it is narrower."""
    conditional: bool = False
    functions: frozenset = frozenset()
    """The library's functions that it was inlined from."""
    attributes: frozenset = frozenset()
    """The attributes that its statement in each of them names, such as `CLOSED`."""
    place: str = ""
    successors: list = field(default_factory=list)
    busy_successors: list = field(default_factory=list)
    """Those of an AMD wave that skips no code for want of an active thread."""

    def within(self, *functions):
        return not self.functions.isdisjoint(functions)

    def later(self):
        """The steps that can follow it."""
        found, queue = set(), [self]
        while queue:
            fresh = set(queue.pop().successors) - found
            found |= fresh
            queue += fresh
        return found

    def __repr__(self):
        return f"`{self.text}` ({self.place})"


class Assembly:
    def __init__(self, text):
        self.is_amd = ".amdgcn_target" in text
        self.steps = list(_read(text, self.is_amd))
        _connect(self.steps)

    @property
    def instructions(self):
        return [step.text for step in self.steps]

    def has(self, function):
        return any(step.within(function) for step in self.steps)


def _read(text, is_amd):
    sources, callers, labels, opens_callee = _sources(text), {}, {}, False
    decode = _gfx90a if "-gfx90a" in text else _amdgcn if is_amd else _ptx
    text = re.sub(r"buffer_invl2\s+(?=buffer_wbinvl1_vol)", "buffer_invl2 ", text)  # One step.
    names = dict(re.findall(r'\.file\s+(\d+)\s.*?([^/"]+)"', re.sub(r'" "', "/", text)))
    for line in re.split(r"\.section\s+\.debug_|\.amdgpu_metadata", text)[0].splitlines():
        code = " ".join(line.partition(";" if is_amd else "//")[0].split())
        if code.startswith(".loc "):
            labels = _labels(_call_stack(line, names, callers), sources)
        elif header := re.match(r"(?:\.\w+ )?\.(func|entry) ", code):
            opens_callee = header[1] == "func"
        elif code == "{" and opens_callee:
            opens_callee = False
            yield Step("entry", "the function's entry")
        elif re.fullmatch(r"[\w$.]+:", code):
            if not re.match(r"(\$L__|\.L)(tmp|func)", code):  # Those are for the debugger.
                yield Step("label", code)
        else:
            for part in re.split(r";|^\{|^\}", code):
                if re.match(r"[@a-z]", part := part.strip()):
                    for step in decode(part):
                        vars(step).update(labels)
                        yield step


def _sources(text):
    """The package's files by their bare names, which are all that a call stack gives.

    Triton's cache may hold a kernel from another checkout, so paths are compared by their ends.
    """
    listed, sources = re.sub(r'" "', "/", text), {}
    for path in jit_functions():
        if path.name not in sources or f'/{Path(*path.parts[-2:])}"' in listed:
            sources[path.name] = path
    return sources


def _call_stack(line, names, callers):
    """Files and lines, innermost first. They are in a comment, or in a chain of `inlined_at`."""
    place = tuple(line.replace(",", " ").split()[1:4])
    if "@[" in line:
        return [(name, int(number)) for name, number in re.findall(r"(\w+\.py):(\d+)", line)]
    caller = re.search(r"inlined_at (\d+) (\d+) (\d+)", line)
    callers[place] = [
        (names[place[0]], int(place[1])),
        *(callers[caller.groups()] if caller else ()),
    ]
    return callers[place]


def _labels(stack, sources):
    origins = [origin(sources[name], line) for name, line in stack if name in sources]
    return {
        "functions": frozenset().union(*(functions for functions, _ in origins)),
        "attributes": frozenset().union(*(attributes for _, attributes in origins)),
        "place": " in ".join(f"{name}:{line}" for name, line in stack),
    }


def _ptx(text):
    conditional = text.startswith("@")
    name, *qualifiers = text.split()[conditional].split(".")
    assert name != "brx", f"an indirect jump: {text}"
    spaces = {qualifier.partition("::")[0] for qualifier in qualifiers}
    scope = "sys" if {"sys", "volatile"} & spaces else "gpu" if "gpu" in spaces else ""
    kind = {"ld": "load", "cp": "load", "st": "store", "atom": "atomic", "red": "atomic"}.get(name)
    if kind and "global" in spaces:
        if {"release", "acq_rel"} & spaces:
            yield Step("release", text, scope)
        yield Step(kind, text, scope)
        if {"acquire", "acq_rel"} & spaces:
            yield Step("acquire", text, scope)
    elif "shared" in spaces:
        yield Step("shared", text)
    elif name in ("bar", "barrier") and qualifiers[0] == "sync" and not conditional:
        yield Step("barrier", text)
    else:
        kind = {"bra": "jump", "call": "call", "ret": "return", "exit": "end", "trap": "end"}
        yield Step(kind.get(name, "other"), text, conditional=conditional)


def _amdgcn(text):
    name, *operands = text.split()
    assert not name.startswith(("s_setpc", "s_swappc")), f"an indirect jump: {text}"
    scope = "" if "sc1" not in operands else "sys" if "sc0" in operands else "gpu"
    if access := re.match(r"(?:global|buffer|flat)_(load|store|atomic)", name):
        if access[1] == "atomic":  # Its sc0 asks for the old value.
            scope = "sys" if "sc1" in operands else "gpu"
        yield Step(access[1], text, scope)
    elif name == "s_waitcnt" and "vmcnt(0)" in operands:
        yield Step("drain", text)
    elif name.startswith(("s_branch", "s_cbranch")):
        yield Step("jump", text, conditional=name != "s_branch")
    else:
        kind = {
            "buffer_wbl2": "release",
            "buffer_inv": "acquire",
            "s_barrier": "barrier",
            "s_endpgm": "end",
        }
        yield Step(kind.get(name, "other"), text, scope)


def _gfx90a(text):
    """It has one L2 and no scope bits. Within the GPU, a wait is all that a release takes."""
    [step], words = _amdgcn(text), text.split()
    if step.kind == "drain":
        yield Step("release", text, "gpu")
    elif "buffer_wbinvl1_vol" in words:
        step.kind, step.scope = "acquire", "sys" if "buffer_invl2" in words else "gpu"
    elif step.kind in ("store", "atomic", "release") or (step.kind == "load" and "glc" in words):
        step.scope = "sys"
    yield step


def _connect(steps):
    labels = [(at, step.text[:-1]) for at, step in enumerate(steps) if step.kind == "label"]
    for at, step in enumerate(steps):
        if step.conditional or step.kind not in ("jump", "return", "end"):
            step.successors = steps[at + 1 : at + 2]
        step.busy_successors = list(step.successors)
        if step.kind == "jump":
            # Inline assembly repeats its labels, and means the nearest.
            places = (place for place, label in labels if label == step.text.split()[-1])
            target = min(places, key=lambda place: abs(place - at))
            step.successors.append(steps[target])
            if step.text.startswith("s_cbranch_execnz") and target > at:
                step.busy_successors = [steps[target]]
            elif not step.text.startswith("s_cbranch_execz"):
                step.busy_successors.append(steps[target])
