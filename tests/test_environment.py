"""The table of environment variables has those that the code reads, and no others."""

import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.tooling

ROOT = Path(__file__).parents[1]


def test_the_table_has_the_variables_of_the_code():
    scripts = [path for path in (ROOT / "scripts").iterdir() if path.is_file()]
    modules = [*ROOT.glob("*.py"), *ROOT.glob("symfuse/**/*.py"), *ROOT.glob("*_tests/**/*.py")]
    source = "".join(path.read_text() for path in scripts + modules)
    named = re.findall(r'(?:"|\$\{?)(SYMFUSE_\w+)', source)
    listed = re.findall(r"^\| `(SYMFUSE_\w+)` \|", (ROOT / "docs/environment.md").read_text(), re.M)
    assert sorted(listed) == sorted({*named})
