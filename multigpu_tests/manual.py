"""The code blocks of the README and of docs/, as a Markdown parser finds them."""

import re
from dataclasses import dataclass
from pathlib import Path

import pytest

markdown_it = pytest.importorskip("markdown_it")

ROOT = Path(__file__).parents[1]
_NOTE = re.compile(r"<!-- (given|not run):\s(.+?)\s-->\s*", re.DOTALL)


@dataclass
class Block:
    name: str
    language: str
    """Empty for an indented block, or a bare fence."""
    text: str
    given: str = ""
    """A fragment's hidden set-up."""
    excuse: str = ""
    """Why it is not run."""
    output: str = ""
    """What the page says that a program prints."""

    def __str__(self):
        return self.name

    @property
    def is_program(self):
        starts_with_import = re.match(r"(#.*\n)*(import|from) ", self.text)
        return self.language == "python" and starts_with_import and not (self.given or self.excuse)


def blocks_of(page):
    blocks, above = [], ""
    for token in markdown_it.MarkdownIt().parse(page.read_text()):
        if token.type in ("fence", "code_block"):
            block = Block(f"{page.name}:{token.map[0] + 1}", token.info, token.content)
            if note := _NOTE.fullmatch(above):
                setattr(block, "given" if note[1] == "given" else "excuse", note[2])
            programs = [it for it in blocks if it.is_program]
            if block.language == "output" and programs:
                programs[-1].output += block.text
            else:
                blocks.append(block)
        above = token.content
    return blocks


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCKS = [block for page in PAGES for block in blocks_of(page)]
