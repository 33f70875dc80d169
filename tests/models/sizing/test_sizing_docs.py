import re
from dataclasses import asdict
from pathlib import Path

from models.policy import COST, PERFORMANCE

ROOT = Path(__file__).resolve().parents[3]


def test_the_page_of_findings_has_exactly_the_codes_that_the_product_gives():
    sources = (
        path for package in ("collectors", "models", "recommender") for path in (ROOT / package).rglob("*.py")
    )
    made = re.compile(r'(?:\bFinding\(\s*code=|\bcase\.find\(\s*)"([a-z-]+)"')
    given = {code for path in sources for code in made.findall(path.read_text("utf-8"))}
    listed = re.findall(r"^\| `([a-z-]+)` \|", (ROOT / "docs/findings.md").read_text("utf-8"), re.MULTILINE)
    assert sorted(listed) == sorted(given)


def test_the_page_on_sizing_has_the_real_defaults():
    page = (ROOT / "docs/sizing.md").read_text("utf-8")
    for key, cost in asdict(COST).items():
        assert f"| `{key}` | {cost:g} | {getattr(PERFORMANCE, key):g} |" in page
