import numpy as np
import pytest

from models.errors import UsageError
from models.quantities import GIB, MIB
from models.sizes import Size
from models.sizing.sums import round_bytes, round_cores
from models.usage.workloads import ContainerCommand
from tests.models.sizing.builders import (
    DAY,
    ROOMY,
    advise,
    card,
    codes,
    message,
    pod,
    size,
    spike,
    workload,
)


def requests(entry):
    return entry.cost.cpu_request_cores, entry.performance.cpu_request_cores


def limits_gib(entry):
    return entry.cost.memory_limit_bytes / GIB, entry.performance.memory_limit_bytes / GIB


def having(**fields):
    return ROOMY.model_copy(update=fields)


def test_a_steady_load_gets_modest_headroom():
    entry = advise(pod(cores=2, gib=8))
    assert requests(entry) == (2.2, 2.4)
    assert limits_gib(entry) == (9, 10)  # 8.8 and 9.6, rounded up
    assert entry.cost.memory_request_bytes == entry.cost.memory_limit_bytes


def test_cost_leaves_a_rare_cpu_peak_uncovered_and_performance_covers_it():
    cores = np.where(np.arange(2 * DAY) % 25 == 0, 4.0, 1.0)  # 4% of the time; the mean is 1.125
    assert requests(advise(pod(cores=cores))) == (1.3, 4.0)


def test_a_load_that_has_just_grown_is_not_outvoted_by_its_past():
    cores = np.r_[np.full(14 * DAY + 48, 0.5), np.full(48, 3.0)]
    assert requests(advise(pod(cores=cores, buckets=15 * DAY))) == (3.0, 3.0)


def test_cpu_never_used_gets_the_floor_and_cpu_never_measured_is_kept():
    assert requests(advise(pod(cores=0))) == (0.01, 0.01)
    entry = advise(pod(cores=None))
    assert requests(entry) == (8, 8)
    assert "metrics-missing" in codes(entry)
    assert limits_gib(entry) == (4.5, 5)


def test_cpu_is_sized_on_the_time_that_it_works():
    works = np.arange(15 * DAY) < 12
    notebook = pod(cores=np.where(works, 3, 0.02), buckets=15 * DAY)
    assert requests(advise(notebook, lifecycle="interactive")) == (3, 3)
    feeder = pod(card(np.where(works, 0.5, 0)), cores=np.where(works, 3, 0.02), buckets=15 * DAY)
    assert requests(advise(feeder)) == (3, 3)


@pytest.mark.parametrize(("limit", "after"), [(None, None), (8, 8), (2, 3.3)])
def test_a_cpu_limit_is_only_ever_raised(limit, after):
    before = Size(cpu_request_cores=1, cpu_limit_cores=limit)
    entry = advise(pod(cores=3), current=before)
    assert (entry.cost.cpu_request_cores, entry.cost.cpu_limit_cores) == (3.3, after)


def test_leaving_the_guaranteed_class_is_said():
    assert "qos-changes" in codes(advise(pod(), current=having(cpu_limit_cores=8)))
    assert "qos-changes" not in codes(advise(pod()))


def test_ray_gets_whole_cores_and_keeps_the_limit_that_it_counts():
    entry = advise(pod(cores=2.6), current=having(cpu_limit_cores=8), whole_cores=True)
    assert requests(entry) == (3, 4)
    assert entry.cost.cpu_limit_cores == 8


def test_a_start_up_peak_in_one_replica_sets_memory_in_both_models():
    hot = pod(name="app-1", gib=spike(8, 30, 0, 7 * DAY), buckets=7 * DAY)
    entry = advise(pod(gib=8, buckets=7 * DAY), hot, current=Size(memory_limit_bytes=64 * GIB))
    assert limits_gib(entry) == (32, 35)  # 30 x 1.05 + 0.25 and 30 x 1.15 + 0.5
    assert "no-start-observed" not in codes(entry)


def test_lowering_memory_without_having_seen_a_start_is_said():
    entry = advise(pod(buckets=15 * DAY))
    assert "no-start-observed" in codes(entry)
    assert limits_gib(entry) == (4.5, 5)


def test_a_small_change_is_ignored_but_an_unsafe_limit_is_not():
    near = Size(cpu_request_cores=1.15, memory_request_bytes=4800 * MIB, memory_limit_bytes=4800 * MIB)
    entry = advise(pod(), current=near)
    assert entry.cost == entry.performance == near
    tight = Size(memory_request_bytes=4200 * MIB, memory_limit_bytes=4200 * MIB)  # within 10% of 4.5Gi
    assert limits_gib(advise(pod(), current=tight)) == (4.5, 5)


def test_file_cache_neither_raises_memory_nor_is_cut_to_rss():
    before = Size(memory_request_bytes=64 * GIB, memory_limit_bytes=64 * GIB)
    entry = advise(pod(gib=62, series={"rss_peak": 6 * GIB}), current=before)
    assert limits_gib(entry) == (64, 64)
    assert "62Gi" in message(entry, "memory-cache")
    assert "6Gi" in message(entry, "memory-cache")
    assert limits_gib(advise(pod(gib=62, series={"rss_peak": 60 * GIB}), current=before)) == (69, 75)


@pytest.mark.parametrize(("shm", "warned"), [(16 * GIB, True), (0, True), (64 * MIB, False), (None, False)])
def test_a_limit_that_shared_memory_could_pass_is_warned_of(shm, warned):
    assert (
        "shared-memory" in codes(advise(pod(), program=ContainerCommand(shared_memory_bytes=shm)))
    ) == warned


def test_an_autoscaled_resource_is_kept_and_the_other_is_sized():
    entry = advise(pod(cores=20), autoscalers={"cpu": "HorizontalPodAutoscaler web"})
    assert requests(entry) == (8, 8)
    assert limits_gib(entry) == (4.5, 5)
    assert "HorizontalPodAutoscaler web" in message(entry, "autoscaled")


@pytest.mark.parametrize(
    ("cores", "typed"), [(0, 0.01), (0.012, 0.015), (0.361, 0.37), (1.1 * 1, 1.1), (2.21, 2.3), (12.1, 12.5)]
)
def test_cores_are_rounded_up_to_what_a_person_would_type(cores, typed):
    assert round_cores(cores) == typed


@pytest.mark.parametrize(("mib", "typed"), [(0, 8), (65, 72), (600, 608), (4097, 4352), (70_000, 69 * 1024)])
def test_memory_is_rounded_up_to_what_a_person_would_type(mib, typed):
    assert round_bytes(mib * MIB) == typed * MIB


def test_tuning_changes_one_model_and_performance_stays_above_cost():
    entry = size(workload(pod(gib=8)), tuning={"cost": {"memory_headroom": 1}})
    assert limits_gib(entry) == (17, 17)
    entry = size(workload(pod(gib=8)), tuning={"performance": {"memory_headroom": 1}})
    assert limits_gib(entry) == (9, 17)


@pytest.mark.parametrize(
    ("key", "value", "hint"),
    [
        ("memory_percentile", 95, "memory_headroom"),
        ("cpu_percentile", 0.95, "50 to 100"),
        ("memory_headroom", 15, "0.15"),
        ("memory_headroom", -0.1, "0.15"),
        ("gpu_headroom", float("nan"), "0.15"),
        ("gpu_headroom", True, "0.15"),
        ("failure_increase", 0, "0.25"),
    ],
)
def test_senseless_tuning_is_refused_with_what_would_do(key, value, hint):
    with pytest.raises(UsageError, match=key) as raised:
        size(workload(pod()), tuning={"cost": {key: value}})
    assert hint in raised.value.fix
