"""The manual explains every code that a program can meet."""

import re
from pathlib import Path

from models.refusals import Code


def test_the_manual_lists_each_code_once():
    table = (Path(__file__).parents[2] / "docs/engine.md").read_text("utf-8").partition("## Codes")[2]
    first_cells = re.findall(r"^\| (`[^|]*) \|", table, re.MULTILINE)
    assert sorted(re.findall("`([a-z-]+)`", " ".join(first_cells))) == sorted(Code)
