"""Each link in the Markdown files, and each page that another file names, leads somewhere."""

import re
import subprocess
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

ROOT = Path(__file__).resolve().parents[2]
FENCED = re.compile(r"^ *(`{3,}|~{3,}).*?^ *\1", re.MULTILINE | re.DOTALL)
CODE_SPAN = re.compile(r"(`+)(?:.|\n(?!\n))+?\1")
LINK = re.compile(r"\]\(([^\s)]+)[^)]*\)|^\[[^]^]+\]: +(\S+)", re.MULTILINE)
NAMED_PAGE = re.compile(r"(?<![\w/-])docs/[\w-]+\.md(?:#[\w-]+)?")
RECORDINGS = re.compile(r"tests/compatibility/[0-9a-f]{7}/")
"""What earlier releases wrote names their own pages, and is never edited."""


@pytest.fixture(scope="module")
def tracked():
    if not (ROOT / ".git").exists():
        pytest.skip("it needs a Git checkout")
    listing = subprocess.run(["git", "ls-files", "-z"], cwd=ROOT, capture_output=True, text=True, check=True)
    names = (name for name in listing.stdout.split("\0") if not RECORDINGS.match(name))
    return [ROOT / name for name in names if (ROOT / name).is_file()]


def anchors(text):
    """Returns the anchors that GitHub gives a page's headings. It numbers those that are repeated."""
    headings = re.findall(r"^#{1,6} +(.+?) *$", FENCED.sub("", text), re.MULTILINE)
    plain = (re.sub(r"\]\([^)]*\)|[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{slug}-{n}" if n else slug for slug, count in Counter(plain).items() for n in range(count)}


def leads_somewhere(link, source):
    """Tells whether a relative link in the file `source` names a file, and a heading, that exist."""
    parts = urlsplit(link)
    target = source.parent / unquote(parts.path) if parts.path else source
    if target.is_file() and target.suffix == ".md" and parts.fragment:
        return unquote(parts.fragment) in anchors(target.read_text("utf-8"))
    return target.exists()


def broken_links(page):
    prose = CODE_SPAN.sub("", FENCED.sub("", page.read_text("utf-8")))
    links = (inline or defined for inline, defined in LINK.findall(prose))
    return [link for link in links if not urlsplit(link).scheme and not leads_somewhere(link, page)]


def test_broken_links_are_told_from_sound_ones_and_from_code(tmp_path):
    (tmp_path / "b.md").write_text("# B\n## `--yes`, or not?\n## B\n```sh\n# Comment\n```\n")
    (page := tmp_path / "a.md").write_text(
        "# A\n[`x`](b.md#--yes-or-not) [x](b.md#b-1) [x](#a) [x](https://example.org/c.md) `[x](c.md)`\n"
        "```\n[x](c.md)\n```\n"
        "[two\nlines](b.md#comment) ![x](c.png) [x](#b)\n\n[x]: d.md\n"
    )
    assert broken_links(page) == ["b.md#comment", "c.png", "#b", "d.md"]


def test_every_relative_link_leads_somewhere(tracked):
    pages = (path for path in tracked if path.suffix == ".md")
    broken = [f"{page.relative_to(ROOT)}: {link}" for page in pages for link in broken_links(page)]
    assert not broken, "\n".join(broken)


def test_every_page_that_source_charts_and_tests_name_exists(tracked):
    broken = [
        f"{path.relative_to(ROOT)}: {page}"
        for path in tracked
        if path.suffix != ".md"
        for page in NAMED_PAGE.findall(path.read_text("utf-8", errors="replace"))
        if not leads_somewhere(page, ROOT / "README.md")
    ]
    assert not broken, "\n".join(broken)
