import dataclasses
import re
import runpy

import pytest
from manual import ROOT


@pytest.fixture(scope="module")
def tool():
    if not (script := ROOT / "tools/config_page.py").exists():
        pytest.skip("the tests are not in a checkout")
    return runpy.run_path(str(script))


def test_the_reference_is_what_the_dataclasses_generate(tool):
    assert (ROOT / "docs/reference/config-keys.md").read_text() == tool["page"](), "Run `make docs`."


def test_a_key_is_listed_with_its_type_default_and_meaning_or_stops_the_page(tool):
    @dataclasses.dataclass
    class Keys:
        """About.

        Attributes:
            rate: Of one
                step.
            stop: Ends it.
        """

        rate: float = 1e-6
        stop: tuple[str | int, ...] | None = None

    @dataclasses.dataclass
    class More(Keys):
        """More."""

        extra: int = 0

    (text,) = tool["sections"]("a", Keys, {})
    assert (
        "| `a.rate` | number | `1e-6` | Of one step. |\n| `a.stop` | list of text or integers |  | Ends it. |" in text
    )
    with pytest.raises(SystemExit, match=r"a\.extra has no meaning"):
        list(tool["sections"]("a", More, {}))


def test_every_link_of_the_reference_leads_to_a_heading(tool):
    for page, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", tool["page"]()):
        text = (ROOT / "docs/reference" / (page or "config-keys.md")).read_text()
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert anchor in ["", *(re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings)], page
