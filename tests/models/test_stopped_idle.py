"""`status` counts what `reclaim` freed, and nothing for metrics that merely end."""

from datetime import timedelta

import pytest

from collectors.attribution.recorded_changes import reclaimed_at
from models.followup.status import StoppedIdle, status_of
from models.report import Observed, Period, Report, Run, Spend
from models.resize.journal import Journal, StopRecord, write_journal
from recommender.formats.status import render_status
from tests.recommender.formats.test_opening import END, START, entry

STOPPED = END - timedelta(hours=10)


def holder(name, cards, end=STOPPED, reclaimed=STOPPED):
    hours = len(cards) * (end - START) / timedelta(hours=1)
    return entry(
        name,
        runs=[Run(pod=f"{name}-{card}", node="a", gpus=[card], start=START, end=end) for card in cards],
        observed=Observed(running_hours=hours),
        spend=Spend(gpu_hours_held=hours, money=3 * hours),
        reclaimed_at=reclaimed,
    )


def status(*entries, namespaces=()):
    return status_of(Report(window=Period(start=START, end=END), recommendations=entries), namespaces)


def test_two_stopped_pods_have_saved_their_hours_since_and_the_card_that_no_neighbour_is_on():
    entries = (
        holder("lab", "01"),
        holder("neighbour", "1", END, None),
        holder("unscraped", "2", reclaimed=None),
    )
    assert status(*entries).stopped_idle == StoppedIdle(workloads=1, cards=1, gpu_hours=20, money=60)
    assert status(*entries, namespaces=["other"]).stopped_idle == StoppedIdle()
    for output in ("table", "markdown", "html"):
        assert "1 idle workload" in render_status(status(*entries), output)


@pytest.mark.parametrize(
    ("end", "hours"), [(END, 0), (END - timedelta(hours=4), 4), (END - timedelta(hours=30), 10)]
)
def test_hours_count_from_the_later_of_the_stop_and_the_last_sample(end, hours):
    assert status(holder("lab", "0", end)).stopped_idle.gpu_hours == hours


def test_a_workload_that_someone_started_again_is_not_stopped():
    document = {"kind": "Deployment", "metadata": {"name": "lab"}, "spec": {"replicas": 0}}
    assert reclaimed_at(document) is None
    stop = StopRecord(at=STOPPED, path=("spec", "replicas"), before=2, after=0)
    write_journal(document, Journal(stop=stop))
    assert reclaimed_at(document) == STOPPED
    assert reclaimed_at(document | {"spec": {"replicas": 1}}) is None
