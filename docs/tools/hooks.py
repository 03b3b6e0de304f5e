"""MkDocs hooks. The pages link to the README and to examples/, which lie outside docs/, so the site gets those too."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).parents[2]
_LANGUAGES = {".py": "python", ".c": "c", ".yaml": "yaml", ".yml": "yaml", ".txt": "text"}


def on_files(files: Files, config: Any) -> Files:
    home = (ROOT / "README.md").read_text("utf-8").replace("](docs/", "](")
    files.append(File.generated(config, "index.md", content=home))
    for example in sorted((ROOT / "examples").iterdir()):
        sources = [
            it for it in (sorted(example.iterdir()) if example.is_dir() else [example]) if it.suffix in _LANGUAGES
        ]
        listings = (f'```{_LANGUAGES[it.suffix]} title="{it.name}"\n{it.read_text("utf-8")}```' for it in sources)
        page = "\n\n".join([f"# examples/{example.name}", *listings])
        if sources:
            path = f"examples/{example.name}.md"
            files.append(File.generated(config, path, content=page, inclusion=InclusionLevel.NOT_IN_NAV))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    return re.sub(r"\]\(\.\./((?:\.\./)*examples/[^)/]+)\)", r"](\1.md)", markdown)
