"""What must hold for any usage and any present size."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from models.quantities import GIB, MIB
from models.sizes import MODEL_NAMES, Size
from models.usage.buckets import Metric, Usage
from models.usage.workloads import DeviceUsage
from tests.models.sizing.builders import CATALOG, WHOLE, applied, card, mig, pod, size, workload

pytestmark = pytest.mark.filterwarnings("error")

MIG_CARDS = [model for model in CATALOG.models if model.profiles]


@st.composite
def workloads(draw, troubled=True):
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    buckets = draw(st.sampled_from([1, 5, 40, 200, 400]))

    def series(top):
        values = top * (1 - random.choice([0, 0.1, 1]) * random.random(buckets) ** random.choice([0.05, 1]))
        return np.where(random.random(buckets) < random.choice([0, 0, 0.3]), np.nan, values)

    def pair(top, convert):
        request, limit = sorted(convert(top * random.uniform(0.3, 2.5)) for _ in range(2))
        return draw(
            st.sampled_from([(None, None), (request, None), (None, limit), (limit, limit), (request, limit)])
        )

    cores, gib = 10 ** random.uniform(-2.5, 1.5), 10 ** random.uniform(-2, 2)
    cpu, memory = pair(cores, lambda each: round(each + 0.001, 3)), pair(gib * GIB, int)
    current = Size(
        cpu_request_cores=cpu[0],
        cpu_limit_cores=cpu[1],
        memory_request_bytes=memory[0],
        memory_limit_bytes=memory[1],
    )
    model = draw(st.sampled_from(MIG_CARDS))
    held = draw(st.sampled_from([None, None, None, *model.profiles[:-1]]))
    peaks = series(min(10 ** random.uniform(-1.7, 0.2), 1))
    device = card(
        peaks * random.choice([0.3, 0.9, 1]),
        series((held.usable_mib if held else model.memory_mib) * random.random() ** 2),
        model=model.id,
        profile=held and held.name,
        gpu_peak=peaks,
        dram_peak=peaks * random.random() if draw(st.booleans()) else None,
    )
    troubles = {
        "oom_limit": np.r_[np.full(buckets - 1, np.nan), memory[1] or 0],
        "cpu_throttled": 0.6 if cpu[1] else None,
        "restarts": 1,
        "rss_peak": gib * GIB / 10,
    }
    chosen = draw(st.sets(st.sampled_from(sorted(troubles)), max_size=2)) if troubled else ()
    only = pod(
        device,
        cores=series(cores),
        gib=series(gib),
        buckets=buckets,
        series={name: troubles[name] for name in chosen},
    )
    return workload(
        only,
        current=current,
        gpu=mig(held.name) if held else WHOLE,
        lifecycle=draw(st.sampled_from(["service", "batch"])),
        whole_cores=draw(st.booleans()),
        autoscalers=draw(st.sampled_from([{}, {}, {}, {"cpu": "HPA a"}, {"memory": "HPA a"}]))
        if troubled
        else {},
    )


def card_of(subject):
    return CATALOG.find(subject.pods[0].devices[0].device.model_name)


def moved(subject, gpu):
    """The same work on another slice: its shares are now of that slice."""
    model, (old,) = card_of(subject), subject.pods[0].devices
    before, after = model.profile(old.device.profile), model.profile(gpu.profile)
    compute = model.sm_share(before) / model.sm_share(after)
    bandwidth = (before or model.profiles[-1]).memory_slices / (after or model.profiles[-1]).memory_slices
    scales = {Metric.GPU_MEAN: compute, Metric.GPU_PEAK: compute, Metric.DRAM_PEAK: bandwidth}
    rows = {
        name: np.minimum(row * scales[name], 1) if name in scales else row
        for name, row in old.usage.series.items()
    }
    new = DeviceUsage(replace(old.device, profile=gpu.profile), Usage(old.usage.first_bucket, rows))
    return replace(subject, pods=(replace(subject.pods[0], devices=(new,)),))


@settings(max_examples=300)
@given(workloads(), st.sampled_from(MODEL_NAMES))
def test_a_second_run_after_applying_says_no_change(subject, model):
    first = size(subject, days=5).size(model)
    assert size(applied(subject, first), days=5).size(model) == first


@settings(max_examples=300)
@given(workloads(troubled=False), st.sampled_from(MODEL_NAMES))
def test_it_still_says_no_change_once_the_history_is_from_the_new_slice(subject, model):
    first = size(subject, days=5).size(model)
    assert size(moved(applied(subject, first), first.gpu), days=5).size(model).gpu == first.gpu


@settings(max_examples=300)
@given(workloads())
def test_sizes_are_valid_and_performance_is_never_below_cost(subject):
    entry, model = size(subject, days=5), card_of(subject)
    for each in (entry.cost, entry.performance):
        assert (each.cpu_request_cores or 0) <= (each.cpu_limit_cores or np.inf)
        assert (each.memory_request_bytes or 0) <= (each.memory_limit_bytes or np.inf)
        assert each.gpu.profile != model.profiles[-1].name
    cost, performance = entry.cost, entry.performance
    assert (performance.reserved_cores or 0) >= (cost.reserved_cores or 0)
    assert (performance.reserved_bytes or 0) >= (cost.reserved_bytes or 0)
    assert (performance.memory_limit_bytes or np.inf) >= (cost.memory_limit_bytes or 0)
    assert model.card_share(model.profile(performance.gpu.profile)) >= model.card_share(
        model.profile(cost.gpu.profile)
    )


@settings(max_examples=300)
@given(workloads())
def test_no_size_is_below_a_peak_and_what_a_finding_keeps_never_shrinks(subject):
    entry, model, now = size(subject, days=5), card_of(subject), subject.current
    kept = {resource for finding in entry.findings for resource in finding.keeps}
    cost, profile = entry.cost, model.profile(entry.cost.gpu.profile)
    if "memory" in kept:
        assert (cost.reserved_bytes or 0) >= (now.reserved_bytes or 0)
    elif entry.observed.memory_peak_bytes is not None:
        assert (cost.memory_limit_bytes or np.inf) >= entry.observed.memory_peak_bytes * 1.02 + MIB
    if "cpu" in kept:
        assert (cost.reserved_cores or 0) >= (now.reserved_cores or 0)
    if "gpu" in kept:
        assert model.card_share(profile) >= model.card_share(model.profile(now.gpu.profile))
    elif profile:
        assert profile.usable_mib > entry.observed.gpu_memory_peak_mib
    assert {step.resource for step in entry.steps} == {"gpu", "cpu", "memory"}
