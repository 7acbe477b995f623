"""The package's Triton functions, as syntax trees."""

import ast
from collections import defaultdict
from functools import cache
from pathlib import Path

import symfuse

PACKAGE = Path(symfuse.__file__).parent


@cache
def jit_functions():
    """The `@triton.jit` functions of each file that has any."""
    found = defaultdict(list)
    for path in sorted(PACKAGE.rglob("*.py")):
        if "triton.jit" in (text := path.read_text()):
            for node in ast.parse(text).body:
                if any("triton.jit" in ast.unparse(d) for d in getattr(node, "decorator_list", ())):
                    found[path].append(node)
    return dict(found)


@cache
def origin(path, line):
    """The function that has this line, if any, and the attributes that its statement names."""
    for function in jit_functions()[path]:
        if function.lineno <= line <= function.end_lineno:
            named = {
                node.attr
                for statement in ast.walk(function)
                if isinstance(statement, ast.Expr | ast.Assign)
                and statement.lineno <= line <= statement.end_lineno
                for node in ast.walk(statement)
                if isinstance(node, ast.Attribute)
            }
            return {function.name}, named
    return set(), set()
