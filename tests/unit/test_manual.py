"""The manual's links lead somewhere, and its reference is that of the commands."""

import re

import pytest

from tests.support import reference
from tests.support.processes import shoal

CHECKOUT = reference.PAGE.parents[1]
PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings}


def test_the_reference_is_current():
    assert reference.PAGE.read_text() == reference.page(), "run `make reference`"


@pytest.mark.parametrize("page", PAGES, ids=lambda it: it.name)
def test_every_link_leads_to_a_page_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{name}#{anchor}"


def test_the_readme_lists_every_page():
    assert {*re.findall(r"\(docs/(\S+\.md)\) \|", PAGES[0].read_text())} == {
        it.name for it in PAGES[1:]
    }


def test_a_shell_can_complete_commands_and_options():
    for line, expected in {
        "shoal fed s": ["split", "show"],
        "shoal run --pre": ["--precision"],
    }.items():
        env = {"_SHOAL_COMPLETE": "complete_bash", "COMP_WORDS": line, "COMP_CWORD": "2"}
        assert shoal(env=env).stdout.split() == expected
