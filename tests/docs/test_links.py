"""Every link in the manual leads somewhere, and every page can be reached."""

import itertools
import re
from urllib.parse import urlsplit

import pytest

from docs import pages


def links(page):
    """The (file, anchor) of each link or picture that stays in the repository."""
    for piece in pages.inline(page):
        url = urlsplit(piece.attrs.get("href") or piece.attrs.get("src") or "")
        if not url.scheme and (url.path or url.fragment):
            here = pages.ROOT / page
            yield (here.parent / url.path).resolve() if url.path else here, url.fragment


def anchors(page):
    """As GitHub makes them from the headings."""
    pairs = itertools.pairwise(pages.tokens(page))
    titles = (title.content for start, title in pairs if start.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", pages.PAGES)
def test_links_and_anchors_resolve(page):
    assert not [
        f"{file.name}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]


def test_the_readme_leads_to_every_page():
    linked = {file for file, _ in links("README.md")}
    assert not [page for page in pages.PAGES[1:] if (pages.ROOT / page).resolve() not in linked]


def test_the_pages_that_the_code_names_exist():
    files = [pages.ROOT / "pyproject.toml", *pages.ROOT.glob("src/**/*.py")]
    named = {page for file in files for page in re.findall(r"docs/[\w-]+\.md", file.read_text("utf-8"))}
    assert named and named <= set(pages.PAGES)
