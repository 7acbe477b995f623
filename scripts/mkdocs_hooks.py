"""Add the README to the site, so that its links are checked like those of any page."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files


def on_files(files: Files, config: MkDocsConfig) -> None:
    readme = Path(config.docs_dir).with_name("README.md").read_text()
    files.append(File.generated(config, "read-me.md", content=readme.replace("](docs/", "](")))


def on_page_markdown(markdown: str, **_: object) -> str:
    return markdown.replace("](../README.md", "](read-me.md")
