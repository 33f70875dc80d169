"""A resize finds the description of its own group, where two groups have a kind of one name."""

import pytest

from models.kube.kinds import Kind, load_kinds
from models.kube.owners import Target
from models.resize.advice import from_report
from tests.models.costs.advice import entry, report, size

KINDS = load_kinds([Kind(kind="StatefulSet", group="apps.kruise.io", live_patch="rolls")])


@pytest.mark.parametrize(
    ("kind", "group"),
    [("StatefulSet", "apps"), ("StatefulSet", "apps.kruise.io"), ("Job", "batch.volcano.sh")],
)
def test_a_resize_is_of_its_targets_group(kind, group):
    advised = entry(size(4, 16), size(1, 4), kind=kind).model_copy(
        update={"target": Target(api_version=f"{group}/v1")}
    )
    [resize] = from_report(report(advised), "cost")
    assert resize.kind_in(KINDS).group == group
