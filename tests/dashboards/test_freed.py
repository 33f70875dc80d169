"""What counts as really freed."""

from datetime import UTC, datetime, timedelta

import pytest

from dashboards.freed import freed_since
from models.devices.catalog import load_catalog
from models.kube.owners import Target
from models.kube.placement import Placement
from models.report import NamespaceSummary, Observed, Outcome, Period, Recommendation, Report, Run, Spend
from models.sizes import Gpu, Size

NOW, DAY = datetime(2026, 12, 1, tzinfo=UTC), timedelta(days=1)
WHOLE = Size(gpu=Gpu(resource="nvidia.com/gpu", count=1))
SLICE = Size(gpu=Gpu(resource="nvidia.com/mig-1g.5gb", count=1, profile="1g.5gb"))
SERVER = Recommendation(
    namespace="ml0",
    kind="Deployment",
    name="a",
    container="main",
    confidence="high",
    current=WHOLE,
    cost=SLICE,
    performance=SLICE,
    gpu_model="A100-40GB",
    observed=Observed(running_hours=48),
    outcomes={"cost": Outcome(gpu_hours_saved=41)},
    placement=Placement(replicas=2),
    target=Target(api_version="apps/v1"),
    runs=(Run(pod="a", start=NOW - DAY, end=NOW),),
)


def changed(entry=SERVER, **fields):
    return entry.model_copy(update=fields)


IDLE = changed(observed=Observed(running_hours=48, gpu_idle_hours=10), spend=Spend(gpu_hours_idle=20))
ENDED = (Run(pod="a", start=NOW - DAY, end=NOW - DAY / 2),)


def report(entry, end, namespace="ml0"):
    return Report(
        window=Period(start=end - DAY, end=end),
        recommendations=(entry,) if entry else (),
        namespaces=(NamespaceSummary(namespace=namespace),),
    )


@pytest.mark.parametrize(
    ("then", "now", "gpus"),
    [
        pytest.param(SERVER, changed(current=SLICE), 2 * 6 / 7, id="moved to slices"),
        pytest.param(SERVER, changed(current=SLICE, placement=Placement(replicas=7)), 1, id="more replicas"),
        pytest.param(SERVER, changed(current=SLICE, placement=Placement(replicas=20)), 0, id="many more"),
        pytest.param(SERVER, SERVER, 0, id="advice not taken"),
        pytest.param(SERVER, None, 0, id="merely ended"),
        pytest.param(changed(outcomes={}), changed(current=SLICE), 0, id="not advised"),
        pytest.param(IDLE, None, 2, id="idle and deleted"),
        pytest.param(IDLE, changed(runs=ENDED, placement=Placement(replicas=0)), 2, id="idle and stopped"),
        pytest.param(IDLE, changed(runs=ENDED), 0, id="idle and no longer scraped"),
        pytest.param(IDLE, SERVER, 0, id="idle and in use again"),
    ],
)
def test_only_advice_that_was_taken_counts(then, now, gpus):
    freed = freed_since(report(then, NOW - 7 * DAY), report(now, NOW), load_catalog())
    assert freed.gpus == pytest.approx(gpus)


def test_a_namespace_that_the_new_report_does_not_cover_freed_nothing():
    assert freed_since(report(IDLE, NOW - DAY), report(None, NOW, "other"), load_catalog()).releases == ()
