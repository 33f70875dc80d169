import re
from dataclasses import asdict
from pathlib import Path

from models.findings import FindingCode
from models.sizing.policy import COST, PERFORMANCE

ROOT = Path(__file__).resolve().parents[3]


def test_the_page_of_findings_has_exactly_the_codes_that_the_product_gives():
    page = (ROOT / "docs/reference.md").read_text("utf-8")
    section = page.partition("\n## Findings\n")[2].partition("\n## ")[0]
    listed = re.findall(r"^- `([a-z-]+)`: ", section, re.MULTILINE)
    assert sorted(listed) == sorted(FindingCode)


def test_the_page_on_sizing_has_the_real_defaults():
    page = (ROOT / "docs/sizing.md").read_text("utf-8")
    for key, cost in asdict(COST).items():
        assert f"| `{key}` | {cost:g} | {getattr(PERFORMANCE, key):g} |" in page
