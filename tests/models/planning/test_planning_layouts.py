from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.capacity.layouts import fullest_layouts, layout_of, split_over_cards, total
from tests.models.planning.fleets import CATALOG, legal_layouts

MIG_MODELS = [model for model in CATALOG.models if model.profiles]
A100 = CATALOG.find("A100-40GB")


def spelt(layout):
    return tuple(sorted(Counter(dict(layout)).elements()))


@pytest.mark.parametrize("model", MIG_MODELS, ids=lambda model: model.id)
def test_the_fullest_layouts_are_those_that_trying_every_placement_finds(model):
    legal = legal_layouts(model.id)
    fullest = {each for each in legal if not any(Counter(each) < Counter(other) for other in legal)}
    assert set(map(spelt, fullest_layouts(model, [each.name for each in model.profiles]))) == fullest


def test_two_3g_fill_a_card_although_one_compute_slice_is_left():
    layouts = [dict(each) for each in fullest_layouts(A100, ["1g.5gb", "3g.20gb"])]
    assert layouts == [{"1g.5gb": 4, "3g.20gb": 1}, {"1g.5gb": 7}, {"3g.20gb": 2}]


@given(st.lists(st.sampled_from(sorted(filter(None, legal_layouts("A100-40GB")))), min_size=1, max_size=8))
def test_the_totals_of_any_legal_node_split_back_into_legal_cards(cards):
    slices = Counter(name for card in cards for name in card)
    split = split_over_cards(A100, layout_of(slices), len(cards))
    assert len(split) == len(cards) and all(split) and total(split) == slices
    assert set(map(spelt, split)) <= legal_layouts("A100-40GB")


@pytest.mark.parametrize("slices", [{"1g.5gb": 15}, {"4g.20gb": 3}, {"1g.5gb+me": 2}, {"1g.5gb": 1}])
def test_totals_that_two_cards_cannot_have_are_not_split(slices):
    assert split_over_cards(A100, layout_of(slices), 2) is None
