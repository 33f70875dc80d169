"""How history is split and scored."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from models.backtest.results import GpuScore
from models.backtest.splitting import Split
from models.backtest.trials import backtest
from models.kube.owners import WorkloadKey
from models.quantities import MIB
from models.samples.bucketing import pods_of
from models.samples.series import SampledWorkload, Signal, Trace, samples_of
from models.sizes import Gpu, Size
from models.sizing.policy import Options
from models.usage.buckets import DAY_SECONDS, Metric, Usage, Window, merge
from models.usage.workloads import Device, Snapshot, Workload

T0 = 1_773_356_400
WINDOW = Window(T0, T0 + 40 * DAY_SECONDS)
OPTIONS = Options()


def workload(cpu, memory_mib=1000, gpu_mib=None, *, sampled=True, namespace="ml0"):
    """One sample every five minutes."""
    times = T0 + 300 * np.arange(1.0, len(cpu) + 1)
    level = np.ones(len(cpu))
    samples = samples_of(times, {Signal.CPU: level * cpu, Signal.MEMORY: level * memory_mib * MIB})
    devices, size = {}, Size()
    if gpu_mib is not None:
        use = samples_of(times, {Signal.GPU: level * 0.05, Signal.GPU_MEMORY: level * gpu_mib})
        devices = {Device("uuid", model_name="NVIDIA A100-SXM4-40GB"): use}
        size = Size(gpu=Gpu(resource="nvidia.com/gpu", count=1))
    traces = (Trace("pod", samples, devices),)
    fields = (WorkloadKey(namespace, "Workload", "a", None, "main"), size, pods_of(traces, WINDOW))
    return SampledWorkload(*fields, traces=traces) if sampled else Workload(*fields)


def run(*workloads, split=None):
    return backtest([Snapshot(each.key.namespace, WINDOW, (each,)) for each in workloads], OPTIONS, split)


@pytest.mark.parametrize("sampled", [True, False])
@pytest.mark.parametrize(
    ("days", "split", "parts"),
    [
        (30, Split(), (14, 7)),
        (21, Split(), (14, 7)),
        (15, Split(), (7.5, 7.5)),
        (10, Split(sized_seconds=DAY_SECONDS), (1, 9)),
        (10, Split(scored_seconds=DAY_SECONDS), (9, 1)),
        (10, Split(2 * DAY_SECONDS, 3 * DAY_SECONDS), (2, 3)),
    ],
)
def test_history_is_split_by_its_own_length_or_as_asked(sampled, days, split, parts):
    [trial] = run(workload([1] * 288 * days, sampled=sampled), split=split).workloads
    lengths = [
        (part.end - part.start).total_seconds() / DAY_SECONDS for part in (trial.sized_on, trial.scored_on)
    ]
    assert lengths == pytest.approx(parts, abs=0.011)
    assert trial.sized_on.end == trial.scored_on.start


@given(st.booleans(), st.floats(0, 50), st.floats(0, 40_000))
@settings(max_examples=20)
def test_later_use_never_reaches_any_rules_advice(sampled, cores, mib):
    def sizes(cores, mib):
        memory = np.array([2000] * 48 + [mib] * 48)
        [trial] = run(workload([1] * 48 + [cores] * 48, memory, memory, sampled=sampled)).workloads
        return trial.sizes

    assert sizes(cores, mib) == sizes(1, 2000)


@pytest.mark.parametrize("sampled", [True, False])
def test_a_five_minute_burst_counts_as_unmet_although_its_bucket_mean_fits(sampled):
    cpu = run(workload([2] * 48 + [0, 0, 6] * 16, sampled=sampled)).totals["krr"].cpu
    assert (cpu.cores, cpu.demand_core_hours) == (2, 8)
    assert cpu.unmet_share == pytest.approx(4 / 6, abs=1e-6)


def test_one_sample_above_the_limit_is_an_overrun():
    fits, passes = (workload([1] * 96, np.array([1000] * 95 + [last])) for last in (1150, 1151))
    memory = run(fits, passes).totals["krr"].memory
    assert (memory.workloads, memory.overruns, memory.gib) == (2, 1, 2300 / 1024)


def test_a_slice_is_scored_on_its_usable_memory_not_its_name():
    totals = run(workload([1] * 96, gpu_mib=5000)).totals
    assert totals["kruize-cost"].gpu == GpuScore(cards=1 / 7, below_seen_peak=1, overruns=1)
    assert (totals["cost"].gpu.below_seen_peak, totals["krr"].gpu) == (0, None)


def test_workloads_that_cannot_be_tested_are_counted_by_reason():
    ignored, gappy = replace(workload([1] * 96), ignored=True), workload([1] * 96)
    [trace] = gappy.traces
    kept = np.r_[:20, 70:96]
    cut = samples_of(trace.samples.times[kept], {Signal.CPU: np.ones(len(kept))})
    gappy = replace(gappy, traces=(Trace("pod", cut),))
    result = run(workload([1] * 20), ignored, gappy, workload([1] * 96), split=Split(least_coverage=0.85))
    assert len(result.workloads) == 1
    assert result.left_out == {
        "under an hour to size on": 1,
        "the ignore annotation": 1,
        "under 85% of a part covered": 1,
    }


def test_kruize_gains_no_cards_by_overlooking_a_second_gpu():
    pair = replace(
        workload([1] * 96, gpu_mib=30_000), current=Size(gpu=Gpu(resource="nvidia.com/gpu", count=2))
    )
    assert run(pair).totals["kruize-cost"].gpu.cards == 2


@pytest.mark.parametrize(("killed_at_mib", "overruns"), [(4096, 1), (2048, 0), (0, 0)])
def test_an_oom_kill_in_the_scored_part_exceeds_every_size_up_to_its_limit(killed_at_mib, overruns):
    subject = workload([1] * 288, 3000, sampled=False)
    usage = subject.pods[0].usage
    kill = Usage(usage.last_bucket - 3, {Metric.OOM_LIMIT: np.array([float(killed_at_mib * MIB)])})
    [trial] = run(replace(subject, pods=(replace(subject.pods[0], usage=merge([usage, kill])),))).workloads
    assert {score.memory.overruns for score in trial.scores.values()} == {overruns}
    assert trial.earlier.oom_killed_at_bytes is None
