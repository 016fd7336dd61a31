"""The README and the pages of docs/, and the code in them."""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def code_of(page):
    """Its Python blocks as one script, whose line numbers are the page's."""
    text, script = page.read_text(), ""
    for block in _BLOCK.finditer(text):
        if block[1] == "python":
            script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n")) + block[2]
    return script


def prose_of(page):
    return _BLOCK.sub("", page.read_text())


def needs_framework(page):
    return bool(re.search(r"^(import|from) (shmloader\.)?(torch|jax)\b", code_of(page), re.MULTILINE))


def run_page(page, scripts):
    """In an empty folder. It must end well, with nothing on standard error and no process left."""
    (scripts.folder / "page.py").write_text(code_of(page))
    return scripts.finish(scripts.launch([sys.executable, "-X", "dev", "page.py"]))
