import re

import pytest

from tests.docs.references import PAGES, current
from tests.rigs import PROJECT

MANUAL = [PROJECT / "README.md", PROJECT / "CHANGELOG.md", *sorted(PROJECT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_references_are_current(page):
    assert page.read_text() == current(page), "run scripts/references"


def test_every_link_leads_somewhere():
    broken = []
    for page in MANUAL:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_every_source_file_that_is_named_exists():
    named = {name for page in MANUAL for name in re.findall(r"`(\w+/[\w/]+\.py)`", page.read_text())}
    assert named
    assert [name for name in named if not any((top / name).exists() for top in (PROJECT, PROJECT / "app/evex"))] == []
