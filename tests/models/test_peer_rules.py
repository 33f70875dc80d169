"""The peers' rules, on numbers that can be checked by hand."""

import numpy as np
import pytest

from models.kube.owners import WorkloadKey
from models.peers import krr, kruize, vpa
from models.peers.kruize import intervals_of, size_like_kruize
from models.quantities import MIB
from models.samples.bucketing import traces_of
from models.samples.series import Signal, Trace, samples_of
from models.sizes import Gpu, Size
from models.sizing.policy import Options
from models.usage.buckets import DAY_SECONDS, Metric, Usage, Window
from models.usage.workloads import Device, DeviceUsage, PodUsage, Snapshot, Workload

CARD = "NVIDIA A100-SXM4-40GB"


def samples(step=900, **values):
    rows = {Signal[name.upper()]: np.array(row, dtype=float) for name, row in values.items()}
    return samples_of(np.arange(1.0, len(next(iter(rows.values()))) + 1) * step, rows)


def intervals(step=900, **values):
    return intervals_of([Trace("pod", samples(step, **values))], slice_activity=True)


def gpu(card, model="cost", **values):
    held = samples(**values)
    return kruize.gpu(
        intervals_of([Trace("pod", held, {Device("", "", card): held})], slice_activity=True), model
    )


def test_kruize_takes_the_peak_under_one_core_and_a_percentile_from_there():
    assert kruize.cpu_cores(intervals(cpu=[0.1, 0.2, 0.3, 0.9]), "cost") == 0.9
    busy = intervals(cpu=[0.1, 0.2, 0.3, 0.9], throttled=[0, 0, 0, 0.1])
    assert [kruize.cpu_cores(busy, model) for model in ("cost", "performance")] == [0.3, 1]
    assert kruize.cpu_cores(intervals(cpu=[0.001, 0]), "cost") is None


@pytest.mark.parametrize(("low", "answer"), [(100, 100), (98.5, 102.1), (10, 120)])
def test_kruize_adds_the_lesser_of_a_fifth_and_the_spike(low, answer):
    seen = intervals(300, memory=[low * MIB, 100 * MIB, 100 * MIB])
    assert kruize.memory_mib(seen) == pytest.approx(answer)


def test_kruize_takes_the_first_profile_that_fits_and_ignores_idle_intervals():
    assert gpu(CARD, gpu=[0, 0, 0, 0.2], gpu_memory=[5120] * 4).profile == "2g.10gb"
    assert gpu(CARD, gpu=[0.1], gpu_memory=[5121]).profile == "1g.10gb"
    assert gpu("NVIDIA H200", gpu=[0.1], gpu_bandwidth=[0.4]).profile == "3g.71gb"
    assert gpu(CARD, gpu=[0.6]) == Gpu(resource="nvidia.com/gpu", count=1)
    assert gpu(CARD, gpu=[0], gpu_memory=[100]) is None
    assert gpu("NVIDIA H100 NVL", gpu=[0.1]) is None


def test_krr_takes_the_busiest_pods_p95_and_the_peak_with_a_margin():
    quiet = Trace("a", samples(cpu=[0.1] * 101, memory=[1000 * MIB] * 101))
    size = krr.size_of([quiet, Trace("b", samples(cpu=np.linspace(0, 2, 101)))], Size(cpu_limit_cores=4))
    assert size == Size(cpu_request_cores=1.9, memory_request_bytes=1150 * MIB, memory_limit_bytes=1150 * MIB)
    floors = krr.size_of([Trace("a", samples(cpu=[0], memory=[0]))], Size())
    assert (floors.cpu_request_cores, floors.memory_limit_bytes) == (0.01, 100 * MIB)


@pytest.mark.parametrize(("days_ago", "level"), [(2, 9), (3, 1)])
def test_the_vpa_forgets_a_peak_once_it_weighs_under_a_tenth(days_ago, level):
    use = np.where(np.arange(8)[::-1] == days_ago, 9.0, 1.0)
    size = vpa.size_of(
        [Trace("a", samples(DAY_SECONDS, cpu=use, memory=use * 1000 * MIB))], Size(), 8 * DAY_SECONDS
    )
    assert size.cpu_request_cores == pytest.approx(1.15 * level)
    assert size.memory_limit_bytes == pytest.approx(1150 * level * MIB)


def bucketed(buckets, profile=None):
    def row(value):
        return np.full(buckets, float(value))

    memory = row(1000 * MIB)
    memory[-1] += 10 * MIB
    usage = {Metric.RUNNING_SECONDS: row(900), Metric.CPU_MEAN: row(2), Metric.CPU_PEAK: row(4)}
    device = Usage(10_001, {Metric.GPU_PEAK: row(0.5), Metric.GPU_MEMORY_PEAK: row(3000)})
    held = (DeviceUsage(Device("uuid", model_name=CARD, profile=profile), device),)
    pod = PodUsage("pod", Usage(10_001, usage | {Metric.MEMORY_PEAK: memory}), held)
    return Workload(WorkloadKey("ml0", "Deployment", "web", None, "app"), Size(cpu_request_cores=8), (pod,))


def entry_of(workload, days):
    end = workload.pods[0].usage.last_bucket * 900
    return size_like_kruize(workload, Snapshot("ml0", Window(end - days * DAY_SECONDS, end), ()), Options())


def test_buckets_become_samples_with_the_same_mean_and_peak():
    [trace] = traces_of(bucketed(1))
    assert trace.samples.get(Signal.CPU).tolist() == [1, 1, 4]
    assert trace.samples.seconds.tolist() == [300] * 3


@pytest.mark.parametrize(("profile", "advised"), [(None, "4g.20gb"), ("3g.20gb", "1g.5gb")])
def test_kruize_sizes_a_clusters_buckets_and_sees_no_activity_on_a_slice(profile, advised):
    entry = entry_of(bucketed(96, profile), days=1)
    assert (entry.cost.cpu_request_cores, entry.cost.cpu_limit_cores) == (4, 4)
    assert entry.cost.memory_limit_bytes == 1020.5 * MIB
    assert entry.performance.gpu.profile == advised
    assert {step.resource for step in entry.steps} == {"cpu", "memory", "gpu"}


def test_kruize_withholds_each_term_that_has_too_few_intervals():
    entry = entry_of(bucketed(192), days=15)
    assert [entry.terms[term].cost.cpu_request_cores for term in ("short", "medium", "long")] == [4, 4, 8]
    assert entry.cost == entry.current
    assert "Has 192 intervals of 15 minutes, and Kruize needs 768" in entry.findings[0].message
