"""Finds the manual's pages, and the code blocks in them."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
# Each page by its path from the repository's root. This is empty when the tests run outside a checkout.
PAGES = {
    page.relative_to(ROOT).as_posix(): page
    for page in (ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.rglob("*.md")))
    if page.exists()
}
FENCED = re.compile(r"(<!-- not run: [^\n]* -->\s*)?^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks(*languages):
    """Return one pytest parameter for each page with code: a list of its (language, code) blocks, in order.

    A block that follows a `<!-- not run: REASON -->` comment is left out. So is CONTRIBUTING.md, whose examples are
    edits to the package and not programs.
    """
    parameters = []
    for name, page in PAGES.items():
        fenced = FENCED.findall(page.read_text())
        runnable = [(language, code) for skipped, language, code in fenced if language in languages and not skipped]
        if runnable and name != "CONTRIBUTING.md":
            parameters.append(pytest.param(runnable, id=name))
    return parameters
