"""The annotations that leave a workload alone."""

from datetime import date

import pytest

from models.kube.opt_outs import opt_out_of


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("ignore", " True", 'ignore: "true"'),
        ("ignore", "false", None),
        ("ignore", "2027-01-15", "a mistake: a date goes in gpu-rightsizer/ignore-until"),
        ("ignore-until", "2027-01-15", 'ignore-until: "2027-01-15"'),
        ("ignore-until", date(2027, 2, 1), 'ignore-until: "2027-02-01"'),
        ("ignore-until", "2027-01-15t08:00:00z", "ignore-until"),
        ("ignore-until", "2027-01-14", None),
        ("ignore-until", "", None),
        ("ignore-until", "15/01/2027", "a mistake: give a date as YYYY-MM-DD"),
        ("ignore-until", "2027-02-30", "a mistake"),
        ("ignore-until", "0001-01-01T00:00:00+01:00", "a mistake"),
    ],
)
def test_a_snooze_includes_its_last_day_and_a_mistake_holds_until_corrected(name, value, said):
    document = {"metadata": {"annotations": {f"gpu-rightsizer/{name}": value}}}
    found = opt_out_of([None, document], today=date(2027, 1, 15))
    assert found is None if said is None else said in found
