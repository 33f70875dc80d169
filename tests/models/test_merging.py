import functools
import itertools
from datetime import UTC, datetime, timedelta

import pytest

from models.errors import RightsizerError
from models.findings import Finding
from models.kube.nodes import BoundPod, Node
from models.report import Period
from models.reporting.merging import merge_reports, restrict
from recommender import pipeline
from recommender.settings import Settings

NOW = datetime(2026, 12, 1, tzinfo=UTC)


@functools.cache
def demo(*namespaces):
    report = pipeline.run(Settings(demo=True, term="short", namespaces=namespaces), NOW)
    # Real shards know the names of each other's pods, and these parts do not.
    waiting = tuple(wait.model_copy(update={"in_the_way": ()}) for wait in report.waiting)
    return report.model_copy(update={"waiting": waiting})


@pytest.fixture(scope="module")
def names():
    return sorted(each.namespace for each in demo().namespaces)


@pytest.fixture(scope="module")
def parts(names):
    return [demo(*names[index::3]).model_copy(update={"shard": (index, 3)}) for index in range(3)]


def changed(parts, **fields):
    return [*parts[:-1], parts[-1].model_copy(update=fields)]


def test_parts_in_any_order_give_the_report_of_a_single_run(names, parts):
    whole = demo(*names)
    assert any(occupant.namespace is None for node in parts[0].nodes for occupant in node.occupants)
    for order in itertools.permutations(parts):
        assert merge_reports(order).model_dump_json() == whole.model_dump_json()


def test_reports_of_separate_namespaces_merge_without_being_shards(names):
    assert merge_reports([demo(names[1]), demo(names[0])]) == demo(*names[:2])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"window": Period(start=NOW - timedelta(1), end=NOW + timedelta(seconds=1))},
            "differ in window.*--end",
        ),
        ({"cluster": "https://other.example"}, "differ in cluster"),
        ({"policy": "kruize"}, "differ in policy"),
        ({"source": "files"}, "differ in source"),
        ({"prices": None}, "differ in prices"),
        ({"shard": (2, 4)}, "not shards of one run"),
        ({"shard": None}, "not shards of one run"),
        ({"shard_settings": "other"}, "different settings"),
        ({"shard": (1, 3)}, "1/3 is given twice"),
        ({"shard": (7, 3)}, "missing: 2/3"),
    ],
)
def test_parts_that_do_not_belong_together_are_refused(parts, fields, message):
    with pytest.raises(RightsizerError, match=message):
        merge_reports(changed(parts, **fields))


def test_a_missing_part_is_named(parts):
    with pytest.raises(RightsizerError, match="missing: 0/3, 2/3"):
        merge_reports(parts[1:2])


def test_a_namespace_is_never_counted_twice(names):
    with pytest.raises(RightsizerError, match=f"{names[0]} is in more than one"):
        merge_reports([demo(*names), demo(names[0])])


def test_shards_that_all_found_nothing_fail_as_a_single_run_does(parts):
    with pytest.raises(RightsizerError, match="No shard found any metrics"):
        merge_reports(part.model_copy(update={"recommendations": ()}) for part in parts)


def test_nodes_are_as_the_last_shard_saw_them(parts):
    gone, stayed, new = (BoundPod(namespace="a", pod=f"p{n}", cpu_cores=n) for n in (1, 2, 3))
    before = [
        part.model_copy(update={"nodes": (Node(name="n", occupants=(gone, stayed)),)}) for part in parts
    ]
    later = (Node(name="n", occupants=(BoundPod(cpu_cores=2), new)),)
    (node,) = merge_reports(changed(before, nodes=later, generated_at=NOW + timedelta(minutes=1))).nodes
    assert node.occupants == (stayed, new)


def test_a_tenant_sees_exactly_what_a_run_on_their_namespace_gives_less_the_nodes(names):
    general = Finding(code="unattributed-gpu", message="Busy: gpu-7, next to a pod of team-secret.")
    whole = demo(*names).model_copy(update={"findings": (*demo(*names).findings, general)})
    for name in names:
        own = {"nodes": None, "gpu_quotas": None, "capacity": None}
        assert restrict(whole, {name}) == demo(name).model_copy(update=own)


def test_someone_with_no_namespace_sees_nothing(names):
    nothing = restrict(demo(*names), ())
    assert nothing.totals.spend.gpu_hours_held is None
    assert not any(name in nothing.model_dump_json() for name in names)
