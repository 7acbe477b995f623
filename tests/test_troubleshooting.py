"""docs/troubleshooting.md quotes the messages that the source has, and misses no fault."""

import ast
import re
from pathlib import Path

import pytest

import symfuse
from tests.test_structure import TREES

pytestmark = pytest.mark.tooling

PAGE = (Path(__file__).parents[1] / "docs" / "troubleshooting.md").read_text()
FAULTS = [name for name in symfuse.__all__ if name.endswith("Error")]
VARIES = "\0"


def quotes():
    """What is in code type in a heading, or in the first column of a table of messages."""
    places = re.findall(r"^### (.*)", PAGE, re.MULTILINE)
    for table in re.findall(r"^\| Message \|.*\n((?:\|.*\n)+)", PAGE, re.MULTILINE):
        places += [row.split("|")[1] for row in table.splitlines()]
    return [quote for place in places for quote in re.findall("`(.*?)`", place)]


def pattern(quote):
    """A number may be one that the source fills in, and `...` may be anything."""
    parts = (re.escape(part) for part in quote.strip(". ").split("..."))
    return re.compile(re.sub(r"\d+", rf"(?:\g<0>|{VARIES})", ".*".join(parts)), re.DOTALL)


def text_of(node):
    match node:
        case ast.Constant(str(text)):
            return re.sub(r"%[dgs]|\{\}", VARIES, text)
        case ast.JoinedStr(parts):
            return "".join(map(text_of, parts))
    return VARIES


def strings(node):
    """All but the docstrings."""
    if isinstance(node, ast.Constant | ast.JoinedStr):
        yield text_of(node)
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from strings(child)


def faults_and_warnings(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and node.args:
            if ast.unparse(node.func).endswith((*FAULTS, ".warn", ".warning", ".say")):
                yield text_of(node.args[0])


def test_every_quoted_message_is_in_the_source():
    source = {text for tree in TREES.values() for text in strings(tree)}
    assert len(quotes()) > 80
    assert [quote for quote in quotes() if not any(map(pattern(quote).search, source))] == []


def test_every_fault_and_warning_is_on_the_page():
    patterns = [*map(pattern, quotes())]
    found = {text for tree in TREES.values() for text in faults_and_warnings(tree)}
    # The shorter ones only pass another message on.
    worded = [text for text in found if len(text.replace(VARIES, " ").split()) > 4]
    assert len(worded) > 50
    assert [text for text in worded if not any(it.search(text) for it in patterns)] == []
