import re
import runpy

import pytest
from manual import FENCED, PAGES, ROOT


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_to_files_and_headings_that_exist(name):
    def prose(page):
        return FENCED.sub("", page.read_text())

    def anchors(page):
        headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", re.sub("`.*?`", "", prose(PAGES[name]))):
        target = PAGES[name].parent / path if path else PAGES[name]
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.skipif(not PAGES, reason="the tests are not in a checkout")
def test_the_readme_lists_every_page_and_every_block_has_a_known_language():
    assert set(re.findall(r"\(docs/([\w-]+\.md)", PAGES["README.md"].read_text())) == PAGES.keys() - {"README.md"}
    kinds = {(name, kind) for name, page in PAGES.items() for _, kind, _ in FENCED.findall(page.read_text())}
    assert not {(name, kind) for name, kind in kinds if kind not in ("python", "yaml", "sh", "json", "text")}


def test_the_page_of_methods_is_what_the_presets_generate():
    if not (script := ROOT / "tools/methods_page.py").exists():
        pytest.skip("the tests are not in a checkout")
    assert (ROOT / "docs/reference/methods.md").read_text() == runpy.run_path(str(script))["page"](), "Run `make docs`."
