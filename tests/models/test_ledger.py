"""The ledger counts what was really held, lasts beyond any window, and credits only our own changes."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from collectors.attribution.recorded_changes import recorded_stop
from collectors.sources import Collection
from models.followup.status import status_of
from models.kube.admission import Constraints
from models.kube.kinds import load_kinds
from models.kube.nodes import BoundPod, Repartitioned
from models.kube.waits import Waiting
from models.resize.journal import Journal, StopRecord, write_journal
from models.usage.buckets import BUCKET_SECONDS, Window, merge
from models.usage.workloads import Member, RecordedChange, RecordedStop, Snapshot
from recommender.formats.status import render_status
from recommender.pipeline import build_report
from recommender.settings import Settings
from recommender.store.ledger import read_accounts, save_ledger
from tests.models.planning.fleets import node
from tests.models.sizing.builders import DAY, END, HOUR, workload
from tests.models.test_changes_of_size import A100_HOUR, LARGE, LESS_MEMORY, SLICED, ran
from tests.scenarios import manifests


def ago(buckets):
    return datetime.fromtimestamp(END - buckets * BUCKET_SECONDS, UTC)


def report_on(*workloads, store=None, ended=0, length=15 * DAY, nodes=None, kinds=("Pod", "Deployment")):
    """A run whose window ended that many buckets ago. With a store it keeps its ledger there."""
    window = Window(ago(ended + length).timestamp(), ago(ended).timestamp())
    labels = Constraints(namespace_labels={"team": "vision"})
    snapshot = Snapshot("ml0", window, workloads, constraints=labels, listed_kinds=frozenset(kinds))
    collection = Collection(source="cluster", window=window, snapshots=[snapshot], nodes=nodes)
    report = build_report(collection, Settings(store=store, all_namespaces=True), ago(ended))
    if store:
        save_ledger(store, report)
    return report


def freed(*workloads, **options):
    ledger = status_of(report_on(*workloads, **options)).ledger
    return ledger.cards_freed, pytest.approx(ledger.gpu_hours, abs=0.01)


def resized(buckets, old_stays=False, by="apply", **new):
    """A service that went from a card to a seventh of one."""
    old = ran(LARGE, 3 * DAY + buckets * old_stays, 0 if old_stays else buckets, name="old", bound=old_stays)
    records = (RecordedChange(by, ago(buckets), LARGE, SLICED),) if by else ()
    return workload(
        old, ran(SLICED, buckets, name="new", bound=True, **new), current=SLICED, recorded_changes=records
    )


def stopped(buckets, *later_pods):
    stops = {} if later_pods else {"lab": RecordedStop(ago(buckets), pods=1)}
    pods = ran(LARGE, 3 * DAY, buckets, busy=0), *later_pods
    return workload(*pods, current=LARGE, name="lab", stops=stops, members={"lab": Member()})


def test_a_stop_and_a_resize_make_one_figure_in_cards_hours_and_money():
    status = status_of(report_on(resized(7 * HOUR), stopped(10 * HOUR)), by="team")
    ledger = status.ledger
    assert (ledger.cards_freed, ledger.gpu_hours, ledger.cost) == pytest.approx(
        (2, 16, 16 * A100_HOUR), abs=0.01
    )
    assert (status.stopped_idle.workloads, status.stopped_idle.gpu_hours) == (1, 10)
    assert render_status(status, "csv").splitlines()[1].startswith("vision,2,16,43.91")
    for output in ("table", "markdown", "html"):
        assert "43.92 USD" in render_status(status, output)


def test_seventeen_days_later_a_window_of_one_day_still_counts_from_the_change(tmp_path):
    workloads = resized(18 * DAY), stopped(18 * DAY)
    assert freed(*workloads, store=tmp_path, ended=17 * DAY) == (2, 24 * 13 / 7)
    assert freed(*workloads, store=tmp_path, length=DAY) == (2, 18 * 24 * 13 / 7)


def test_the_time_between_two_windows_counts_only_if_the_same_pods_held_on(tmp_path):
    report_on(resized(10 * DAY), store=tmp_path, ended=9 * DAY)
    replaced = replace(resized(10 * DAY), pods=(ran(SLICED, DAY, name="another", bound=True),))
    ledger = status_of(report_on(replaced, store=tmp_path, length=DAY)).ledger
    assert (ledger.gpu_hours, ledger.unmeasured_hours) == pytest.approx(
        ((23 + 24) * 6 / 7, 8 * 24 + 1), abs=0.01
    )


@given(st.lists(st.integers(0, 4 * DAY), max_size=5))
def test_the_total_does_not_depend_on_when_or_how_often_reports_ran(tmp_path_factory, ends):
    store, workloads = tmp_path_factory.mktemp("store"), (resized(5 * DAY), stopped(5 * DAY))
    for ended in sorted(ends, reverse=True) + ends:  # and then out of order, as with --end
        report_on(*workloads, store=store, ended=ended)
    assert freed(*workloads, store=store) == (2, 5 * 24 * 13 / 7)


def test_a_stuck_rollout_is_a_cost_in_the_ledger_and_in_the_window():
    stuck = resized(36 * HOUR, old_stays=True)
    assert freed(stuck) == (0, -36 / 7)
    status = status_of(report_on(stuck))
    assert (status.saving.gpu_hours, status.changes[0].verdict) == (
        pytest.approx(-36 / 7, abs=0.01),
        "too-early",
    )


SMALL = LESS_MEMORY.model_copy(update={"gpu": SLICED.gpu})
TWO_CARDS = LARGE.model_copy(update={"gpu": LARGE.gpu.model_copy(update={"count": 2})})


def one_name(*pods, name="app-0", **now):
    """Merges pods that followed each other under one name, as the collectors do."""
    held = [gpu for pod in pods for gpu in pod.devices]
    devices = {
        gpu.device: replace(gpu, usage=merge(each.usage for each in held if each.device == gpu.device))
        for gpu in held
    }
    usage, now = merge(pod.usage for pod in pods), {"bound": True} | now
    return replace(pods[-1], pod=name, usage=usage, devices=tuple(devices.values()), **now)


def remade(buckets, name="app-0", overlap=0, pause=0):
    old = ran(LARGE, 3 * DAY, buckets + pause)
    return one_name(old, ran(SMALL, buckets + overlap, busy=0.4, index=1), name=name)


def stateful(*pods, at=DAY, before=LARGE, after=SMALL, **fields):
    records = (RecordedChange("apply", ago(at), before, after),)
    return workload(*pods, current=after, kind="StatefulSet", recorded_changes=records, **fields)


def outcome(subject, **options):
    status = status_of(report_on(subject, kinds=("Pod", "StatefulSet"), **options))
    changes = [(change.by, change.verdict) for change in status.changes]
    hours = (pytest.approx(each.gpu_hours, abs=0.01) for each in (status.ledger, status.saving))
    return status.ledger.cards_freed, *hours, changes


@pytest.mark.parametrize("with_store", [False, True])
@pytest.mark.parametrize(
    ("subject", "cards", "slice_hours"),
    [
        (stateful(remade(DAY)), 1, 24),
        (stateful(remade(DAY), remade(DAY, "app-1")), 2, 48),
        (stateful(remade(DAY, overlap=1), at=DAY + 0.5), 1, 24),
        (stateful(remade(DAY, overlap=3), at=DAY + 2.5), 1, 24),
        (stateful(remade(DAY), remade(DAY + 5 * HOUR, "app-1"), at=DAY + 5 * HOUR), 2, 53),
        (stateful(remade(DAY, pause=DAY), at=DAY + 5 * HOUR), 1, 24),
    ],
    ids=["one", "two", "within a bucket", "the card lingers", "a slow rollout", "while stopped"],
)
def test_a_pod_made_anew_under_its_name_saves_as_any_other(subject, cards, slice_hours, with_store, tmp_path):
    store, hours = tmp_path if with_store else None, slice_hours * 6 / 7
    outcome(subject, store=store, ended=12 * HOUR)
    assert outcome(subject, store=store) == (cards, hours, hours, [("apply", "ok")])


def test_a_pod_that_keeps_its_name_saves_a_card_only_from_its_own_turn():
    both = ran(TWO_CARDS, 3 * DAY, DAY), ran(TWO_CARDS, 3 * DAY, DAY, index=1)
    subject = stateful(one_name(*both, ran(LARGE, DAY)), at=2 * DAY, before=TWO_CARDS, after=LARGE)
    assert outcome(subject) == (1, 24, 24, [("apply", "ok")])


def test_a_slice_that_the_request_does_not_name_is_one_change_with_the_rest():
    unnamed = SMALL.model_copy(update={"gpu": LARGE.gpu.model_copy(update={"profile": "1g.5gb"})})
    subject = stateful(replace(remade(DAY), size=unnamed), at=DAY + 2, after=LESS_MEMORY)
    assert outcome(replace(subject, current=unnamed)) == (1, 24 * 6 / 7, 24 * 6 / 7, [("apply", "ok")])


def test_a_pod_that_went_back_to_the_same_card_shows_its_time_on_the_slice():
    pod = one_name(ran(LARGE, DAY, 2 * DAY), ran(SLICED, DAY, DAY, busy=1, index=1), ran(LARGE, DAY))
    _, _, hours, changes = outcome(workload(pod, current=LARGE, kind="StatefulSet"))
    assert (hours, [verdict for _, verdict in changes]) == (24 * 6 / 7, ["ok", "regressed"])


@pytest.mark.parametrize(
    ("now", "verdict"),
    [({}, "too-early"), ({"restarts": 6, "exit_code": 1, "waiting_reason": "CrashLoopBackOff"}, "regressed")],
)
def test_a_new_pod_without_samples_is_not_judged_by_those_of_its_namesake(now, verdict):
    pod = one_name(ran(LARGE, 3 * DAY, DAY), size=SMALL, **now)
    assert outcome(stateful(pod))[1:] == (0, 0, [("apply", verdict)])


def test_a_namesake_that_finds_no_node_has_regressed():
    wait = Waiting(
        namespace="ml0", kind="StatefulSet", name="app", resource=SMALL.gpu.resource, count=1, since=ago(DAY)
    )
    pod = one_name(ran(LARGE, 3 * DAY, DAY), size=SMALL, bound=False)
    assert outcome(stateful(pod, waiting=wait)) == (0, 0, 0, [("apply", "regressed")])


def test_hours_without_telemetry_save_nothing():
    busy = np.where(np.arange(14 * HOUR) < 7 * HOUR, np.nan, 0.05)
    assert freed(resized(14 * HOUR, busy=busy)) == (1, 6)


def test_neither_anothers_change_nor_metrics_that_merely_end_are_ours():
    ended = workload(ran(LARGE, DAY, DAY), current=LARGE, name="lab", members={"lab": Member()})
    assert freed(resized(DAY, by=None), ended) == (0, 0)


def test_what_was_started_again_keeps_its_hours_and_frees_no_card(tmp_path):
    report_on(stopped(2 * DAY), store=tmp_path, ended=DAY)
    again = stopped(2 * DAY, ran(LARGE, 12 * HOUR, name="again", bound=True))
    assert freed(again, store=tmp_path) == freed(again, store=tmp_path) == (0, 36)


def test_what_is_deleted_after_our_stop_stays_freed_but_a_run_that_cannot_list_it_adds_nothing(tmp_path):
    report_on(stopped(3 * DAY), store=tmp_path, ended=2 * DAY)
    for kinds in ((), ("Pod",)):
        assert freed(store=tmp_path, ended=DAY, kinds=kinds) == (1, 24)
    assert freed(store=tmp_path) == (1, 72)


def test_what_is_deleted_between_two_windows_may_have_run_and_stops_counting(tmp_path):
    report_on(stopped(9 * DAY), store=tmp_path, ended=8 * DAY)
    assert freed(store=tmp_path, length=DAY) == (0, 23)


def test_a_stop_frees_nothing_while_its_pod_stays_on_the_node():
    assert freed(replace(stopped(DAY), pods=(ran(LARGE, 3 * DAY, busy=0, bound=True),))) == (0, 0)


@pytest.mark.parametrize(("model", "cost", "unpriced"), [("A100-40GB", 24 * A100_HOUR, 0), (None, None, 24)])
def test_a_stop_whose_pods_are_forgotten_is_priced_by_its_record_or_said_to_have_no_price(
    model, cost, unpriced
):
    forgotten = replace(stopped(DAY), pods=(), stops={"lab": RecordedStop(ago(DAY), pods=1, gpu_model=model)})
    status = status_of(report_on(forgotten))
    assert (status.ledger.cost, status.ledger.unpriced_gpu_hours) == (pytest.approx(cost), unpriced)
    assert ("no price" in render_status(status, "markdown")) == bool(unpriced)


def test_the_cards_that_a_layout_partitions_are_taken_and_their_empty_slices_are_a_cost():
    ours = {
        "repartitioned": Repartitioned(at=ago(7 * HOUR), whole_before=4),
        "occupants": (BoundPod(gpus={"nvidia.com/mig-1g.5gb": 1}),),
    }
    cut = node("gpu-0", mig=[{"1g.5gb": 7}] * 2 + [{}] * 2).model_copy(update=ours)
    assert freed(resized(7 * HOUR), nodes=(cut,)) == (1 - 2, 7 * (1 - 2))


def test_a_damaged_file_is_set_aside_and_not_overwritten(tmp_path, caplog):
    report_on(stopped(DAY), store=tmp_path)
    (tmp_path / "ledger" / "ml0.json").write_text('{"namespace": "ml0", "since')
    assert "ml0" not in read_accounts(tmp_path) and "damaged" in caplog.text
    assert freed(stopped(DAY), store=tmp_path) == (1, 24)
    assert len(list((tmp_path / "damaged").iterdir())) == 1


@pytest.mark.parametrize(
    ("replicas", "writer", "later_pods", "is_ours"),
    [
        (0, "gpu-rightsizer", (), True),
        (1, "kubectl", (), False),
        (0, "kubectl", (), False),
        (0, "gpu-rightsizer", (ran(LARGE, HOUR, HOUR),), False),
    ],
    ids=["ours", "started", "stopped again by hand", "ran since"],
)
def test_an_old_stop_record_claims_no_later_stop(replicas, writer, later_pods, is_ours):
    document = manifests.deployment("ml0", "lab", replicas)
    write_journal(
        document, Journal(stop=StopRecord(at=ago(DAY), path=("spec", "replicas"), before=2, after=0, pods=2))
    )
    document["metadata"]["managedFields"] = [
        {"manager": "gpu-rightsizer", "fieldsV1": {"f:metadata": {}}},
        {"manager": writer, "fieldsV1": {"f:spec": {"f:replicas": {}}}},
    ]
    (container,) = load_kinds()["Deployment"].containers(document)
    stop = recorded_stop(document, container, (ran(LARGE, DAY, DAY), *later_pods))
    assert stop == (RecordedStop(ago(DAY), pods=2) if is_ours else None)


@pytest.mark.parametrize(("hours", "verdict"), [(0.25, "too-early"), (36, "regressed")])
def test_a_change_whose_new_pod_finds_no_node_has_regressed(hours, verdict):
    since = ago(0) - timedelta(hours=hours)
    wait = Waiting(
        namespace="ml0", kind="Deployment", name="app", resource="nvidia.com/mig-1g.5gb", count=1, since=since
    )
    records = (RecordedChange("apply", since, LARGE, SLICED),)
    stuck = workload(ran(LARGE, 3 * DAY, bound=True), current=SLICED, waiting=wait, recorded_changes=records)
    status = status_of(report_on(stuck))
    assert [change.verdict for change in status.changes] == [verdict]
    assert (status.ledger.cards_freed, status.ledger.gpu_hours) == (0, 0)


@pytest.mark.parametrize(
    ("cards", "changes"), [("4141", 0), ("41414141", 0), ("44114411", 0), ("444111", 1), ("4414111", 3)]
)
def test_runs_that_take_turns_at_two_sizes_are_no_change(cards, changes):
    sizes = [LARGE.model_copy(update={"gpu": LARGE.gpu.model_copy(update={"count": int(n)})}) for n in cards]
    runs = [ran(size, 2 * HOUR, (len(sizes) - place) * 3 * HOUR) for place, size in enumerate(sizes)]
    status = status_of(report_on(workload(*runs, current=sizes[-1], kind="CronJob", lifecycle="batch")))
    assert (len(status.changes), bool(status.saving.gpu_hours)) == (changes, bool(changes))
