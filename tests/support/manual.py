"""The README, the docs and the help pages, as text."""

import re
import shlex

import host

_FILES = [*host.ROOT.glob("*.md"), *host.ROOT.glob("docs/*.md"), *host.ROOT.glob("web/docs/*.md")]
PAGES = {path.relative_to(host.ROOT).as_posix(): path.read_text(encoding="utf-8") for path in sorted(_FILES)}


def commands(page):
    """The words of each line of its shell blocks."""
    blocks = re.findall(r"^```sh\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)
    return [shlex.split(line, comments=True) for block in blocks for line in block.splitlines()]
