import pytest

from benchmarks.slowdown import fit, read_table, score
from models.sizing.gpu.slowdown import WITH_BANDWIDTH, WITHOUT_BANDWIDTH, slowdown_of
from tests.models.sizing.builders import A100, CATALOG

CARD = CATALOG.find(A100)


@pytest.mark.parametrize(
    ("with_bandwidth", "shipped", "most_error"),
    [(True, WITH_BANDWIDTH, 0.17), (False, WITHOUT_BANDWIDTH, 0.2)],
)
def test_the_shipped_fit_is_that_of_the_miso_table_and_holds_on_models_left_out(
    shared_data, with_bandwidth, shipped, most_error
):
    table = read_table(shared_data / "mig-slowdown-miso.csv", with_bandwidth)
    error, held = score(table)
    assert fit(table) == shipped
    assert error <= most_error
    assert held >= 0.8


def test_slowdown_is_one_plus_the_time_added_for_sms_and_bandwidth():
    # 1 + 0.417 x 0.5^3 x (98 / 42 - 1) + 0.547 x 0.25^0.5 x (8 / 4 - 1)
    slowdown = slowdown_of(0.5, 0.25, CARD, None, CARD.profile("3g.20gb"))
    assert (slowdown.low, slowdown.expected, slowdown.high) == (1.1, 1.34, 1.6)


def test_a_larger_slice_is_never_slower_and_a_quiet_load_gets_no_estimate():
    assert slowdown_of(0.4, 0.01, CARD, CARD.profile("4g.20gb"), None).high == 1
    assert slowdown_of(0.35, 0.25, CARD, None, CARD.profile("4g.20gb")) is None
