"""The docs' Python blocks: programs run, and signatures are those of the code."""

import ast
import inspect
import re
import runpy
from pathlib import Path

import pytest

import symfuse

pytestmark = pytest.mark.tooling

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]
STANDALONE = ["README.md", "docs/backend.md"]
"""Their programs must make the process group themselves, so test_examples.py launches them."""


def blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def programs(page):
    return [block for block in blocks(page) if block.startswith("import torch\n")]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("page", "index"),
    [
        pytest.param(page, index, marks=[pytest.mark.inductor] * ("torch.compile" in program))
        for page in PAGES
        for index, program in enumerate(programs(page))
        if page not in STANDALONE
    ],
)
def test_a_program_passes_its_own_checks(ctx, tmp_path, page, index):
    program = programs(page)[index]
    assert "assert" in program
    script = tmp_path / f"rank{ctx.rank}.py"  # Triton reads a kernel's source from its file.
    script.write_text(program)
    runpy.run_path(str(script))


def test_signatures_are_those_of_the_code():
    text = "".join(block for page in PAGES for block in blocks(page))
    found = re.findall(r"^(\w+)(\([^()]*\*,[^()]*\))", text, re.MULTILINE)
    assert found
    for name, parameters in found:
        real = inspect.signature(getattr(symfuse, name)).parameters.values()
        bare = inspect.Signature([p.replace(annotation=p.empty) for p in real])
        assert ast.unparse(ast.parse(f"def f{parameters}: ...")) == f"def f{bare}:\n    ...", name
