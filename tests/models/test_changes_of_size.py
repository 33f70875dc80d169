"""Changes of size: how they are found and judged, what they saved, and what is advised afterwards."""

from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from collectors.sources import Collection
from models.followup.status import status_of
from models.kube.fingerprints import Fingerprint
from models.quantities import GIB
from models.sizes import Gpu, Share, Size
from models.usage.buckets import BUCKET_SECONDS, DAY_SECONDS, Window
from models.usage.workloads import Change, RecordedChange, Snapshot
from recommender.pipeline import build_report
from recommender.settings import Settings
from recommender.store.regressions import remember
from tests.models.sizing.builders import DAY, END, HOUR, LAST, WHOLE, card, codes, message, mig, pod, workload

NOW = datetime.fromtimestamp(END, UTC)
LARGE = Size(cpu_request_cores=8, memory_request_bytes=32 * GIB, memory_limit_bytes=32 * GIB, gpu=WHOLE)
SLICED = LARGE.model_copy(update={"gpu": mig("1g.5gb")})
LESS_MEMORY = LARGE.model_copy(update={"memory_request_bytes": 5 * GIB, "memory_limit_bytes": 5 * GIB})
A100_HOUR = 2.7447


def report_of(*workloads, store=None):
    window = Window(END - 15 * DAY_SECONDS, END)
    collection = Collection(source="cluster", window=window, snapshots=[Snapshot("ml0", window, workloads)])
    return build_report(collection, Settings(store=store), NOW)


def entry_of(subject, **options):
    return report_of(subject, **options).recommendations[0]


def ran(size, buckets, ended=0, busy=0.05, index=0, mib=3000, **fields):
    """A pod of that size. With `busy` None its GPU has no telemetry."""
    cards = [card(busy, mib, profile=size.gpu.profile, index=index)] if size.gpu and busy is not None else []
    fields = {"name": f"pod-{ended}-{index}", "node": "gpu-0", **fields}
    return pod(*cards, size=size, buckets=buckets, ended=ended, **fields)


def service(new, buckets=DAY, old=LARGE, earlier=None, changes=(), name="app", **after):
    pods = ran(old, 3 * DAY, buckets, **(earlier or {})), ran(new, buckets, **after)
    return workload(*pods, current=new, changes=changes, name=name)


def sweep(before, after, new=SLICED, image="app:1", failed=(), **fields):
    """Runs of those lengths in hours, an hour apart."""
    runs = [(LARGE, hours, {"fingerprint": Fingerprint(image="app:1")}) for hours in before]
    for index, hours in enumerate(after):
        runs.append(
            (new, hours, {"fingerprint": Fingerprint(image=image), "failed": index in failed, **fields})
        )
    pods, ended = [], HOUR
    for size, hours, details in reversed(runs):
        pods.insert(0, ran(size, round(hours * HOUR), ended, **details))
        ended += round(hours * HOUR) + HOUR
    return workload(*pods, current=new, kind="CronJob", lifecycle="batch")


def once(value, buckets=DAY, at=10, otherwise=np.nan):
    values = np.full(buckets, otherwise)
    values[at] = value
    return values


def blaming(entry):
    return {signal.name for change in entry.changes for signal in change.signals if signal.blames}


def limited(cores):
    return LARGE.model_copy(update={"cpu_request_cores": cores, "cpu_limit_cores": cores})


QUEUE = {"earlier": {"series": {"queue_peak": 0}}, "series": {"queue_peak": 7}}
NEW_IMAGE = (Change(LAST - DAY, "the image changed from a to b"),)
HARMS = {
    "gpu-saturation": service(SLICED, 2 * HOUR, busy=1),
    "oom-kills": service(LESS_MEMORY, series={"oom_limit": once(5 * GIB)}),
    "cpu-throttling": service(limited(1), old=limited(8), series={"cpu_throttled": 0.6}),
    "restarts": service(SLICED, series={"restarts": once(4)}),
    "waiting-requests": service(SLICED, busy=0.4, **QUEUE),
    "run-hours": sweep([5, 5, 5], [11.5, 11.5, 11.5], busy=0.5),
    "failed-pods": sweep([5, 5, 5], [1, 1], failed=(0, 1)),
}


@pytest.mark.parametrize("signal", HARMS)
def test_each_harm_is_a_regression_and_the_earlier_size_is_advised(signal):
    entry = entry_of(HARMS[signal])
    (change,) = entry.changes
    assert (change.verdict, blaming(entry)) == ("regressed", {signal})
    assert entry.cost == entry.performance == entry.terms["short"].cost == change.before
    assert change.reason in message(entry, "regressed")
    assert change.restore_command in message(entry, "regressed")


@pytest.mark.parametrize(
    ("subject", "verdict", "reason"),
    [
        (service(SLICED, busy=0.4), "ok", "no harm in 24 h"),
        (service(SLICED, 6 * HOUR, busy=0.4), "too-early", "for 6 h since"),
        (service(SLICED, busy=None), "too-early", "GPU has had no telemetry"),
        (service(SLICED, busy=0), "too-early", "no work since"),
        (service(SLICED, busy=once(1, otherwise=0.4)), "ok", "no harm"),
        (
            service(SLICED, series={"oom_limit": once(32 * GIB)}),
            "regressed",
            "1 OOM kill in 24 h",
        ),
        (service(SLICED, earlier={"series": {"restarts": 1}}, series={"restarts": 1}), "ok", "no harm"),
        (service(LARGE, old=SLICED, series={"restarts": 1}), "ok", "Not put down"),
        (service(SLICED, busy=0.8, cores=3, **QUEUE), "too-early", "load grew"),
        (service(SLICED, changes=NEW_IMAGE, series={"restarts": once(4)}), "too-early", "image"),
        (service(SLICED, changes=NEW_IMAGE, busy=1), "regressed", "changed too"),
        (service(SLICED, 10 * DAY, busy=np.repeat([0.4, 1], [8 * DAY, 2 * DAY])), "ok", "no harm in 7 days"),
        (
            service(SLICED, 2 * DAY, changes=NEW_IMAGE, busy=np.repeat([0.4, 1], DAY)),
            "ok",
            "no harm in 24 h",
        ),
        (sweep([5, 5, 5], [5, 5.5, 5], busy=1), "ok", "no harm in 3 runs"),
        (sweep([5, 5, 5], [5]), "too-early", "1 measured run"),
        (sweep([5, 5, 5], [11.5]), "too-early", "seem longer"),
        (sweep([2, 5, 12], [3, 8, 11]), "too-early", "seem longer"),
        (sweep([5, 5, 5], [11, 11, 11], image="app:2"), "too-early", "image"),
        (sweep([5, 5, 5], [11, 11, 11], gib=12), "too-early", "load grew"),
    ],
)
def test_verdicts(subject, verdict, reason):
    entry = entry_of(subject)
    (change,) = entry.changes
    assert (change.verdict, "regressed" in codes(entry)) == (verdict, verdict == "regressed"), change.reason
    assert reason in change.reason


def test_the_same_size_spelt_another_way_or_defaulted_is_no_change():
    limits_only = limited(2).model_copy(update={"cpu_request_cores": None, "memory_request_bytes": None})
    assert entry_of(service(limits_only, old=limited(2))).changes == ()
    assert entry_of(workload(ran(limited(8), DAY), current=LARGE)).changes == ()


def test_a_pod_that_dies_before_any_sample_is_a_regression():
    dying = pod(size=SLICED, buckets=0, restarts=6, exit_code=1, waiting_reason="CrashLoopBackOff")
    assert blaming(entry_of(workload(ran(LARGE, DAY, HOUR), dying, current=SLICED))) == {"restarts"}


def test_the_undo_record_parts_a_pod_that_kept_its_name():
    record = RecordedChange("apply", datetime.fromtimestamp(END - DAY_SECONDS + 60, UTC), LARGE, LESS_MEMORY)
    kept = ran(LESS_MEMORY, 3 * DAY, series={"oom_limit": once(5 * GIB, 3 * DAY, at=-5)})
    entry = entry_of(workload(kept, current=LESS_MEMORY, kind="StatefulSet", recorded_changes=(record,)))
    (change,) = entry.changes
    assert (change.before, change.by, change.verdict) == (LARGE, "apply", "regressed")
    assert change.at.timestamp() == END - DAY_SECONDS
    assert change.restore_command == "recommend undo -n ml0 StatefulSet/app --yes"


def test_its_devices_part_a_pod_that_kept_its_name():
    devices = ran(LARGE, 2 * DAY, DAY).devices + ran(SLICED, DAY, busy=1, index=1).devices
    kept = replace(ran(SLICED, 3 * DAY), devices=devices)
    (change,) = entry_of(workload(kept, current=SLICED, kind="StatefulSet")).changes
    assert (change.before, change.after, change.by, change.verdict) == (LARGE, SLICED, "other", "regressed")


def restored():
    slow = sweep([5, 5, 5], [11.5, 11.5, 11.5], busy=0.3)
    return replace(slow, current=LARGE)


def test_a_restored_size_is_not_advised_again():
    assert entry_of(sweep([5, 5, 5], [], new=LARGE)).cost.gpu == SLICED.gpu
    entry = entry_of(restored())
    assert [(change.verdict, change.restored) for change in entry.changes] == [
        ("regressed", True),
        ("too-early", False),
    ]
    assert codes(entry) & {"regressed", "regressed-before"} == {"regressed-before"}
    assert entry.cost.gpu == entry.performance.gpu == WHOLE
    assert entry.cost.cpu_request_cores < 8
    saving = status_of(report_of(restored())).saving
    assert saving.cards_before == saving.cards_after


def test_the_store_remembers_after_the_window_has_moved_on_until_the_code_changes(tmp_path, caplog):
    remember(tmp_path, report_of(restored()), NOW)
    later = sweep([5, 5, 5], [], new=LARGE)
    assert entry_of(later, store=tmp_path).cost.gpu == WHOLE
    assert entry_of(replace(later, changes=(Change(LAST + 1, "new"),)), store=tmp_path).cost.gpu == SLICED.gpu
    still_slow = entry_of(sweep([], [11.5] * 3), store=tmp_path)
    assert "regressed" in codes(still_slow)
    assert still_slow.performance.gpu == WHOLE
    (tmp_path / "regressions" / "ml0.json").write_text("{")
    assert entry_of(later, store=tmp_path).changes == ()
    assert "damaged" in caplog.text


def test_what_regressed_comes_first():
    wasteful = workload(ran(LARGE, 10 * DAY), current=LARGE, name="a")
    assert report_of(wasteful, HARMS["oom-kills"]).recommendations[0].name == "app"


@pytest.mark.parametrize(
    ("subject", "gpu_hours"),
    [
        (service(SLICED), 24 * 6 / 7),
        (service(SLICED, busy=None), 0),
        (service(SLICED, busy=np.repeat([0.4, np.nan], DAY // 2)), 12 * 6 / 7),
        (service(LARGE, old=SLICED), -24 * 6 / 7),
        (service(LARGE, old=SLICED, busy=None), -24 * 6 / 7),
        (sweep([5, 5], [11.5, 11.5]), 10 - 23 / 7),
        (sweep([5, 5], [3, 5], failed=(0,)), 5 - 8 / 7),
        (sweep([5, 5], [1, 1]), 2 - 2 / 7),
        (sweep([5, 5], [5, 5], busy=None), 0),
        (sweep([2, 2], [16, 16]), 4 - 32 / 7),
        (
            workload(ran(LARGE, DAY, DAY), ran(SLICED, DAY), ran(SLICED, DAY, index=1), current=SLICED),
            24 - 48 / 7,
        ),
    ],
)
def test_the_saving_is_net(subject, gpu_hours):
    saving = status_of(report_of(subject)).saving
    assert saving.gpu_hours == pytest.approx(gpu_hours, abs=0.01)
    assert saving.money == pytest.approx(gpu_hours * A100_HOUR, abs=0.02)


def cards(*workloads):
    saving = status_of(report_of(*workloads)).saving
    return saving.cards_before, saving.cards_after, saving.cards_after_restoring


def test_cards_are_physical_and_an_unseen_one_is_not_freed():
    def moved(index, busy=0.4, to=9, old=LARGE):
        return service(SLICED, old=old, name=f"app-{index}", earlier={"index": index}, index=to, busy=busy)

    assert cards(moved(0), moved(1), moved(2)) == (3, 1, 1)
    assert cards(moved(0), moved(1, to=8)) == (2, 2, 2)
    assert cards(moved(0), moved(1, busy=None)) == (2, 2, 2)
    assert cards(moved(0), moved(1, busy=1)) == (2, 1, 2)
    half = LARGE.model_copy(update={"gpu": mig("3g.20gb")})
    neighbour = workload(ran(half, 5 * DAY, index=1), current=half, name="neighbour")
    assert cards(moved(0), moved(1, old=half), neighbour) == (2, 2, 2)


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(
            st.sampled_from([LARGE, SLICED, LESS_MEMORY, limited(1), Size(cpu_request_cores=1)]),
            st.integers(1, DAY),
            st.sampled_from([None, 0, 0.3, 1]),
        ),
        min_size=1,
        max_size=8,
    ),
    st.sampled_from(["service", "batch"]),
)
def test_no_history_saves_more_than_its_first_size_would_have_held(history, lifecycle):
    pods, ended = [], 0
    for size, buckets, busy in history:
        pods.append(ran(size, buckets, ended, busy))
        ended += buckets
    report = report_of(workload(*pods, current=history[0][0], lifecycle=lifecycle))
    (entry,) = report.recommendations
    assert status_of(report).saving.gpu_hours <= ended * BUCKET_SECONDS / 3600
    for change in entry.changes:
        assert change.before != change.after
        assert (change.verdict == "regressed") == bool(change.blamed)
        if "gpu" in change.blamed and change.after.gpu:
            assert change.after.gpu not in (entry.cost.gpu, entry.performance.gpu)


SHARE = Share(by="hami", memory_mib=3584, compute_percent=10)
FRACTION = LARGE.model_copy(update={"gpu": Gpu(resource="nvidia.com/gpu", count=1, share=SHARE)})


@pytest.mark.parametrize(
    ("busy", "is_the_cards", "verdict"),
    [(0.05, False, "ok"), (0.1, False, "regressed"), (0.05, True, "too-early"), (0.9, True, "too-early")],
)
def test_a_move_to_a_fraction_is_judged_by_the_pods_own_figures_against_its_cap(busy, is_the_cards, verdict):
    subject = service(FRACTION, busy=busy)
    old, new = subject.pods
    new = replace(new, devices=tuple(replace(each, shared=is_the_cards) for each in new.devices))
    assert entry_of(replace(subject, pods=(old, new))).changes[0].verdict == verdict


@pytest.mark.parametrize(("percent", "verdict"), [(None, "ok"), (10, "too-early")])
def test_its_own_memory_alone_can_clear_a_fraction_only_if_that_is_all_it_limits(percent, verdict):
    gpu = FRACTION.gpu.model_copy(update={"share": SHARE.model_copy(update={"compute_percent": percent})})
    subject = service(LARGE.model_copy(update={"gpu": gpu}), busy=np.nan)
    assert entry_of(subject).changes[0].verdict == verdict
