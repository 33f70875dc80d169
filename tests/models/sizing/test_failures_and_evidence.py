import numpy as np
import pytest

from models.kube.owners import Pool
from models.quantities import GIB
from models.sizes import Size
from models.usage.buckets import Reading, Usage
from models.usage.workloads import Change, PodUsage
from tests.models.sizing.builders import (
    DAY,
    HOUR,
    LAST,
    ROOMY,
    WHOLE,
    advise,
    applied,
    card,
    codes,
    gpu_is_kept,
    message,
    mig,
    pod,
    profiles,
    size,
    spike,
    usage,
    workload,
)

LIMITED = Size(
    cpu_request_cores=2, cpu_limit_cores=2, memory_request_bytes=4 * GIB, memory_limit_bytes=4 * GIB
)


def unchanged(entry):
    return entry.cost == entry.performance == entry.current


def killed_at(gib, name="app-0"):
    return PodUsage(name, usage(1, 3, oom_limit=gib * GIB))


def runs(count, seconds=300, **fields):
    series = {"running_seconds": seconds}
    return [
        pod(name=f"job-{n}", run=f"job-{n}", buckets=1, ended=2 * n + 5, series=series, **fields)
        for n in range(count)
    ]


def test_a_pod_killed_before_any_sample_goes_above_the_limit_that_failed():
    entry = advise(killed_at(4), current=LIMITED)
    assert (entry.cost.memory_limit_bytes, entry.performance.memory_limit_bytes) == (5 * GIB, 6 * GIB)
    assert entry.cost.memory_request_bytes == 5 * GIB
    assert entry.cost.cpu_request_cores == 2
    assert "4Gi" in message(entry, "oom-killed")


def test_ten_kills_at_one_limit_give_one_increase_and_a_rerun_gives_no_more():
    subject = workload(*(killed_at(4, f"run-{n}") for n in range(10)), current=LIMITED)
    first = size(subject)
    assert first.cost.memory_limit_bytes == 5 * GIB
    assert unchanged(size(applied(subject, first.cost)))


def test_the_increase_for_one_kill_is_capped():
    entry = advise(killed_at(400), current=Size(memory_limit_bytes=400 * GIB))
    assert entry.performance.memory_limit_bytes == 432 * GIB


def test_after_a_kill_nothing_shrinks_but_a_saturated_slice_still_grows():
    kill = {"oom_limit": spike(np.nan, 32 * GIB)}
    entry = advise(pod(card(), series=kill))
    assert (entry.cost.cpu_request_cores, entry.cost.gpu, entry.cost.memory_limit_bytes) == (
        8,
        WHOLE,
        40 * GIB,
    )
    entry = advise(pod(card(1, profile="1g.5gb"), series=kill), gpu=mig("1g.5gb"))
    assert profiles(entry) == ("2g.10gb", "2g.10gb")


def test_a_gpu_that_was_never_used_is_named_after_a_kill_too():
    entry = advise(pod(card(0), buckets=8, series={"oom_limit": spike(np.nan, 32 * GIB, 7, 8)}))
    assert gpu_is_kept(entry, "gpu-unused")


def test_a_kill_with_no_limit_raises_the_request_and_adds_no_limit():
    entry = advise(pod(gib=8, series={"oom_limit": spike(np.nan, 0)}), current=Size())
    assert (entry.cost.memory_request_bytes, entry.cost.memory_limit_bytes) == (10 * GIB, None)


@pytest.mark.parametrize(
    "failing",
    [
        [pod(card(0, 0), cores=0.01, gib=0.01, waiting_reason="CrashLoopBackOff", exit_code=127)],
        [pod(card(0, 0), cores=0.01, gib=0.01, series={"restarts": 1}, exit_code=127)],
        [pod(card(0, 0), cores=0.01, gib=0.01, restarts=40, exit_code=127)],
        [PodUsage("app-0", Usage(), restarts=20, exit_code=127)],
        runs(20, exit_code=127),
    ],
)
def test_a_crash_loop_is_neither_low_usage_nor_idle(failing):
    entry = advise(*failing)
    assert unchanged(entry)
    assert "127: the command was not found" in message(entry, "crash-looping")
    assert "gpu-idle" not in codes(entry)
    assert entry.confidence == "low"


def test_a_crash_loop_that_was_replaced_days_ago_is_over():
    bad = pod(name="bad", buckets=8, ended=2 * DAY, series={"restarts": 3}, waiting_reason="CrashLoopBackOff")
    assert advise(bad, pod()).cost.cpu_request_cores == 1.1


def test_a_few_old_restarts_are_not_a_crash_loop():
    entry = advise(
        pod(buckets=15 * DAY, restarts=9, exit_code=1, series={"restarts": spike(0, 1, 5, 15 * DAY)})
    )
    assert "crash-looping" not in codes(entry)
    assert entry.cost.cpu_request_cores == 1.1


@pytest.mark.parametrize("starved", [{"cores": 2}, {"cores": 1.2, "series": {"cpu_throttled": 0.6}}])
def test_a_starved_gpu_gets_more_cpu_once_and_not_less_gpu(starved):
    subject = workload(pod(card(), gib=3, **starved), current=LIMITED)
    entry = size(subject)
    assert gpu_is_kept(entry, "cpu-starved")
    assert (entry.cost.cpu_request_cores, entry.cost.cpu_limit_cores) == (2.5, 3)
    assert (entry.performance.cpu_request_cores, entry.performance.cpu_limit_cores) == (3, 4)
    again = size(applied(subject, entry.performance))
    assert again.performance == entry.performance


def test_throttling_beside_a_busy_gpu_or_none_is_not_starvation():
    for cards in ([], [card(0.95)]):
        entry = advise(pod(*cards, cores=2), current=LIMITED)
        assert codes(entry) & {"cpu-starved", "cpu-throttled"} == {"cpu-throttled"}
        assert entry.cost.cpu_limit_cores == 3


def test_throttling_at_start_up_alone_changes_nothing():
    entry = advise(pod(card(), series={"cpu_throttled": spike(np.nan, 0.9, 0)}), current=LIMITED)
    assert profiles(entry) == ("1g.5gb", "1g.5gb")


def test_too_little_data_says_what_it_has_and_when_advice_is_due():
    entry = advise(pod(card(), buckets=2, series={"running_seconds": [300, 900]}))
    assert unchanged(entry)
    assert message(entry, "too-little-data") == (
        "Has 20 min of running history and needs 1 h. "
        "If it keeps running, advice is due in 40 min, at 2027-01-15 08:40 UTC."
    )
    assert "8 more runs" in message(advise(*runs(4), pool=Pool()), "too-little-data")
    assert "queued" in message(advise(), "too-little-data")
    assert "init container" in message(advise(*runs(1), init=True), "too-little-data")


def test_advice_starts_at_one_hour_pooled_over_runs():
    assert unchanged(advise(*runs(11), pool=Pool()))
    assert advise(*runs(12), pool=Pool()).cost.cpu_request_cores == 1.1


def test_a_reading_alone_shrinks_nothing():
    entry = advise(reading=Reading(cpu_cores=0.1, memory_bytes=GIB), gpu=WHOLE)
    assert unchanged(entry)
    assert codes(entry) == {"snapshot-only", "gpu-metrics-missing"}


def test_an_ignored_workload_is_measured_but_never_advised():
    entry = advise(pod(card()), killed_at(32, "app-1"), ignored=True)
    assert unchanged(entry)
    assert codes(entry) == {"ignored"}
    assert entry.observed.gpu_memory_peak_mib == 3000
    assert all(term.cost == entry.current for term in entry.terms.values())


def test_dropped_samples_are_counted_and_change_no_size():
    entry = advise(pod(card(dropped_samples=spike(np.nan, 3))))
    assert "3 impossible samples" in message(entry, "bad-samples")
    assert profiles(entry) == ("1g.5gb", "1g.5gb")


@pytest.mark.parametrize(
    ("pods", "confidence"),
    [
        ([pod(card(), buckets=7 * DAY)], "high"),
        ([pod(buckets=3 * DAY)], "medium"),
        ([pod(buckets=3 * HOUR)], "low"),
        ([pod(name=f"app-{n}", buckets=3 * HOUR) for n in range(100)], "low"),
        ([pod(buckets=8 * DAY, gib=np.where(np.arange(8 * DAY) % 4, 4, np.nan))], "medium"),
        ([pod(buckets=8 * DAY, gib=spike(4, 8, 9, 8 * DAY))], "low"),
    ],
)
def test_confidence_follows_length_coverage_and_steadiness(pods, confidence):
    assert advise(*pods).confidence == confidence


@pytest.mark.parametrize(
    ("count", "seconds", "confidence"), [(4, 900, "low"), (6, 900, "medium"), (200, 300, "high")]
)
def test_confidence_in_one_off_jobs_follows_the_number_of_runs(count, seconds, confidence):
    assert advise(*runs(count, seconds), pool=Pool(), lifecycle="batch").confidence == confidence


def test_runs_too_short_for_scrapes_are_advised_with_a_warning():
    entry = advise(*runs(200, 30), pool=Pool())
    assert (entry.confidence, entry.cost.cpu_request_cores) == ("low", 1.1)
    assert "short-runs" in codes(entry)


@pytest.mark.parametrize(
    ("days", "terms"), [(0.5, []), (7, ["short", "medium"]), (90, ["short", "medium", "long"])]
)
def test_each_term_that_fits_is_what_a_report_on_it_would_say(days, terms):
    subject = workload(pod(gib=spike(4, 12, 4 * DAY, 8 * DAY), buckets=8 * DAY))
    entry = size(subject, days=days)
    assert list(entry.terms) == terms
    for term, length in zip(terms, (1, 7, 15), strict=False):
        assert entry.terms[term].cost == size(subject, days=length).cost
        assert entry.terms[term].cost.memory_limit_bytes == (4.5 if term == "short" else 13) * GIB


NEW_IMAGE = (Change(LAST - 2 * DAY, "the image changed from a:1 to a:2"),)


def old_version(**fields):
    return pod(card(0.05, 16000), name="old", buckets=5 * DAY, ended=2 * DAY, **fields)


def test_a_new_image_that_uses_less_is_sized_on_itself():
    entry = advise(old_version(gib=16), pod(card()), changes=NEW_IMAGE)
    assert profiles(entry) == ("1g.5gb", "1g.5gb")
    assert entry.cost.memory_limit_bytes == 4.5 * GIB
    assert "from a:1 to a:2" in message(entry, "workload-changed")
    assert entry.confidence != "high"
    assert profiles(advise(old_version(gib=16), pod(card()))) == ("3g.20gb", "3g.20gb")


def test_what_did_not_change_with_the_image_keeps_its_whole_history():
    entry = advise(old_version(gib=spike(4, 12, 9, 5 * DAY)), pod(card()), changes=NEW_IMAGE)
    assert entry.cost.memory_limit_bytes == 13 * GIB
    assert "workload-changed" not in codes(advise(old_version(), pod(card(0.05, 16000)), changes=NEW_IMAGE))


def test_the_new_version_keeps_a_start_up_peak_from_during_the_rollout():
    new = pod(gib=spike(4, 8, 0, 2 * DAY + 1), buckets=2 * DAY + 1)
    entry = advise(pod(name="old", gib=16, buckets=5 * DAY, ended=2 * DAY), new, changes=NEW_IMAGE)
    assert entry.cost.memory_limit_bytes == 9 * GIB


def test_a_quiet_night_after_a_release_is_not_a_change():
    cycle = 3 + 2 * np.sin(np.arange(5 * DAY) * 2 * np.pi / DAY)
    old, new = pod(name="old", gib=cycle, buckets=5 * DAY, ended=8), pod(gib=1, buckets=8)
    entry = advise(old, new, changes=(Change(LAST - 8, "the image changed"),))
    assert entry.cost.memory_limit_bytes == 5.5 * GIB


def test_nothing_shrinks_in_the_first_hour_after_a_change():
    old, new = pod(card(), name="old", ended=2), pod(card(), buckets=2)
    entry = advise(old, new, changes=(Change(LAST - 2, "the arguments changed"),))
    assert unchanged(entry)
    assert "due in about 45 min" in message(entry, "too-little-data")


def test_one_small_run_does_not_erase_the_larger_runs_before_it():
    large, small = pod(name="a", run="a", gib=16, ended=2 * DAY), pod(name="b", run="b")
    assert (
        advise(large, small, changes=NEW_IMAGE, pool=Pool(), current=ROOMY).cost.memory_limit_bytes
        == 18 * GIB
    )


@pytest.mark.parametrize(
    "pods",
    [
        [pod(gib=np.where(np.arange(2 * DAY) < 5, 4, np.nan))],
        [pod(), pod(name="app-1", gib=None), pod(name="app-2", gib=None)],
        [pod(gib=0)],
    ],
)
def test_memory_that_is_mostly_unseen_or_always_zero_is_kept(pods):
    for current in (ROOMY, Size()):
        entry = advise(*pods, current=current)
        assert [each.keeps for each in entry.findings if each.code == "metrics-missing"] == [("memory",)]
        assert entry.cost.memory_request_bytes == current.memory_request_bytes
        assert entry.cost.cpu_request_cores == 1.1


def test_cpu_that_is_mostly_unseen_is_kept():
    assert advise(pod(cores=np.where(np.arange(2 * DAY) < 5, 1, np.nan))).cost.cpu_request_cores == 8


def test_a_replica_without_memory_samples_is_mentioned():
    assert "67%" in message(advise(pod(), pod(name="b"), pod(name="c", gib=None)), "partial-data")


OFTEN = np.where(np.arange(2 * DAY) % 3, np.nan, 15)


@pytest.mark.parametrize(
    ("subject", "keeps"),
    [
        (pod(card(dropped_samples=1)), ("gpu",)),
        (pod(card(0, dropped_samples=OFTEN)), ("gpu",)),
        (pod(card(), gib=np.where(OFTEN > 0, np.nan, 4), series={"dropped_samples": OFTEN}), ("memory",)),
        (pod(card(), series={"dropped_samples": 9}), ("gpu", "cpu", "memory")),
    ],
)
def test_many_dropped_samples_keep_what_they_may_have_measured(subject, keeps):
    entry = advise(subject)
    assert [each.keeps for each in entry.findings if each.code == "bad-samples"] == [keeps]
    for cost in (entry.cost, entry.terms["short"].cost):
        kept = (cost.gpu == WHOLE, cost.cpu_request_cores == 8, cost.memory_limit_bytes == 32 * GIB)
        assert kept == tuple(each in keeps for each in ("gpu", "cpu", "memory"))
    assert "gpu-idle" not in codes(entry)


def test_runs_that_failed_with_an_unknown_exit_code_keep_failing():
    assert "last 3 pods failed" in message(advise(*runs(20, failed=True)), "crash-looping")
    assert "crash-looping" not in codes(advise(*runs(20, failed=True, exit_code=143)))


def test_a_first_sample_that_is_not_the_start_is_no_start():
    assert advise(pod()).observed.start_seen
    assert "no-start-observed" in codes(advise(pod(start_missed=True)))


def test_exit_137_far_from_the_limit_still_keeps_memory():
    entry = advise(pod(restarts=2, exit_code=137))
    assert "exit code 137" in message(entry, "killed")
    assert entry.cost.memory_limit_bytes == entry.current.memory_limit_bytes
    assert entry.cost.cpu_request_cores < entry.current.cpu_request_cores


def test_exit_137_at_the_limit_is_a_probable_kill():
    entry = advise(pod(card(), gib=spike(2, 31.97), restarts=2, exit_code=137))
    assert "Probably" in message(entry, "oom-killed")
    assert (entry.cost.cpu_request_cores, entry.cost.gpu) == (8, WHOLE)
    assert entry.cost.memory_limit_bytes == 40 * GIB
    assert "oom-killed" not in codes(advise(pod(restarts=2, exit_code=137)))
    assert "oom-killed" not in codes(advise(pod(gib=31.97, exit_code=137, ended=DAY)))


@pytest.mark.parametrize(
    ("marked", "restarted", "said"),
    [([9, 10], [10], "once"), ([9, 10], [], "once"), ([9, 10], [9, 10], "2 times"), ([9, 20], [], "2 times")],
)
def test_one_kill_in_two_buckets_counts_once(marked, restarted, said):
    series = {"oom_limit": spike(np.nan, 32 * GIB, marked), "restarts": spike(0, 1, restarted)}
    assert f"memory {said}," in message(advise(pod(series=series)), "oom-killed")
