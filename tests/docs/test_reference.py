"""docs/reference.md says what the code does."""

from enum import StrEnum

import pytest

from recommender.configuration import declared
from recommender.settings import Settings
from tests.docs import reference

PAGE = reference.PAGE.read_text("utf-8")


class HalfExplained(StrEnum):
    OLD = "old"
    """It has a meaning."""
    NEW = "new"


def test_the_page_is_in_step_with_the_code():
    assert reference.rewritten(PAGE) == PAGE, "run python -m tests.docs.reference"


def test_the_page_has_each_region_once():
    assert [region[2] for region in reference.REGION.finditer(PAGE)] == list(reference.REGIONS)


def test_a_code_without_a_meaning_is_refused():
    with pytest.raises(reference.Undocumented, match=r"HalfExplained\.NEW"):
        list(reference.codes(HalfExplained, {}))


def test_the_part_written_by_hand_names_each_table_of_the_settings_file():
    by_hand = reference.REGION.sub("", PAGE)
    assert [name for name in Settings.model_fields if not declared(name) and f"[{name}]" not in by_hand] == []
