"""Every way to weaken one fence of the package, found in its source and applied in memory."""

import ast
import importlib
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import triton

from tests.runtime.fences.source import PACKAGE, jit_functions

_WEAKER = {
    "acquire": ["relaxed"],
    "release": ["relaxed"],
    "acq_rel": ["acquire", "release", "relaxed"],
    "sys": ["gpu"],
    "gpu": ["cta"],
    ".cv": [""],
}
_WEAKER_ASSEMBLY = {
    ".sys.": ("sys_to_gpu", ".gpu."),
    "s_waitcnt vmcnt(0)": ("no_waitcnt", "s_nop 0"),
}


@dataclass(frozen=True)
class Mutant:
    name: str
    path: Path
    function: str
    site: int
    """Which of the function's nodes it replaces."""
    replacement: ast.AST

    @contextmanager
    def applied(self):
        """Kernels that are built meanwhile have the flaw. Their lines stay as they are."""
        parts = self.path.relative_to(PACKAGE.parent).with_suffix("").parts
        function = getattr(importlib.import_module(".".join(parts)), self.function)
        tree = function.parse()
        old = _nodes(tree.body[0])[self.site]
        _Replace(old, ast.copy_location(self.replacement, old)).visit(tree)
        # Triton's key for a kernel does not see the change, so each mutant has an empty cache.
        with (
            TemporaryDirectory() as empty,
            triton.knobs.cache.scope(),
            mock.patch.object(function, "parse", return_value=tree) as parse,
        ):
            triton.knobs.cache.dir = empty
            yield
        assert parse.called, f"{self.function} was not compiled"


class _Replace(ast.NodeTransformer):
    def __init__(self, old, new):
        self.old, self.new = old, new

    def visit(self, node):
        return self.new if node is self.old else self.generic_visit(node)


def _nodes(function):
    """Those of its body, in the order of the source. Triton's own tree has no decorator."""
    body = function.body[ast.get_docstring(function) is not None :]
    nodes = [node for statement in body for node in ast.walk(statement) if hasattr(node, "lineno")]
    return sorted(nodes, key=lambda node: (node.lineno, node.col_offset))


def _weakenings(node, volatiles):
    match node:
        case ast.Expr(ast.Call(ast.Attribute(attr=name) | ast.Name(id=name))):
            if name in ("debug_barrier", "drain_stores"):
                yield f"no_{name}", ast.Pass()
        case ast.Name(id="SEM"):  # A helper passes its caller's order on.
            yield "SEM_to_relaxed", ast.Constant("relaxed")
        case ast.Attribute(attr="scope_bits"):
            yield "no_scope_bits", ast.Constant("")
        case ast.Constant(True) if node in volatiles:
            yield "no_volatile", ast.Constant(False)
        case ast.Constant(str(text)):
            for weaker in _WEAKER.get(text, ()):
                yield f"{text.strip('.')}_to_{weaker or 'default'}", ast.Constant(weaker)
            for strong, (name, weak) in _WEAKER_ASSEMBLY.items():
                if strong in text:
                    yield name, ast.Constant(text.replace(strong, weak))


def _find():
    for path, functions in jit_functions().items():
        for function in functions:
            nodes, seen = _nodes(function), Counter()
            volatiles = [n.value for n in nodes if getattr(n, "arg", None) == "volatile"]
            if path.parent.name != "device":  # Elsewhere such loads are no part of a protocol.
                volatiles = []
            for site, node in enumerate(nodes):
                for change, replacement in _weakenings(node, volatiles):
                    seen[change] += 1
                    name = f"{function.name}-{change}-{seen[change]}"
                    yield Mutant(name, path, function.name, site, replacement)


MUTANTS = list(_find())
"""Each is named for its function, its change, and which such change of that function it is."""
