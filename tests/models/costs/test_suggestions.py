from hypothesis import given
from hypothesis import strategies as st

from models.costs.prices import built_in_prices
from models.devices.nvidia import WHOLE_GPU
from models.findings import Finding
from models.quantities import GIB
from models.report import GpuNeed, Outcome
from tests.models.costs.advice import OPTIONS, WHOLE, entry, evaluated, mig, node, one, ran, size

CARD = OPTIONS.catalog.find("A100-40GB")


def job(name, **fields):
    return entry(size(10, 50, WHOLE), size(5, 10, WHOLE), name=name, kind="Job", replicas=0, **fields)


def test_the_quota_follows_what_ran_at_the_same_time():
    def quota(second_started_hours_ago):
        pods = {"a": [ran(100, 10)], "b": [ran(second_started_hours_ago, 10)]}
        return evaluated(job("a"), job("b"), pods=pods)[1].resource_quota

    assert quota(50) == {"requests.cpu": "6", "requests.memory": "12Gi", "requests.nvidia.com/gpu": "1"}
    assert quota(95) == {"requests.cpu": "12", "requests.memory": "24Gi", "requests.nvidia.com/gpu": "2"}


def test_short_runs_in_a_row_are_one_at_a_time():
    pods = {"a": [ran(50, 0.25, seconds=30.0)] * 30}
    assert evaluated(job("a"), pods=pods)[1].resource_quota["requests.nvidia.com/gpu"] == "1"


def test_the_quota_leaves_room_to_roll_a_deployment_and_caps_the_gpu_given_up():
    web = entry(size(4, 16, WHOLE), size(1, 4, mig("1g.5gb")), replicas=2)
    assert evaluated(web, pods={"web": [ran(100, 100)] * 2})[1].resource_quota == {
        "requests.cpu": "3",
        "requests.memory": "12Gi",
        "requests.nvidia.com/gpu": "0",
        "requests.nvidia.com/mig-1g.5gb": "3",
    }


def test_the_quota_admits_a_job_that_is_still_queued():
    waiting = entry(
        size(30, 8, WHOLE.model_copy(update={"count": 4})), name="b", kind="Job", hours=0, replicas=0
    )
    quota = evaluated(job("a"), waiting, pods={"a": [ran(9, 9)]})[1].resource_quota
    assert (quota["requests.cpu"], quota["requests.nvidia.com/gpu"]) == ("30", "4")


def test_limit_range_defaults_are_the_median_request_and_the_largest_memory():
    entries = [
        entry(size(9, 99), size(cores, gib), name=str(gib)) for cores, gib in ((0.1, 1), (0.5, 2), (4, 20))
    ]
    assert evaluated(*entries)[1].limit_range == {
        "defaultRequest": {"cpu": "500m", "memory": "2Gi"},
        "default": {"memory": "20Gi"},
    }


def test_nothing_is_suggested_without_history():
    for entries in ([], [entry(size(1, 1), hours=0.2, lifecycle="interactive")]):
        summary = evaluated(*entries)[1]
        assert (summary.resource_quota, summary.limit_range, summary.notebook_sizes) == ({}, {}, ())


def notebook(name, cores, gib, gpu=None, **fields):
    seen = {"cpu_peak_cores": cores, "memory_peak_bytes": int(gib * GIB)}
    return entry(
        size(32, 256, gpu), name=str(name), kind="Notebook", lifecycle="interactive", seen=seen, **fields
    )


def test_notebook_sizes_follow_use_and_leave_out_sidecars():
    entries = [
        notebook("a", 0.7, 3),
        notebook("a", 0.01, 0.05, container="proxy"),
        notebook("b", 3, 7, WHOLE),
    ]
    assert evaluated(*entries)[1].notebook_sizes == (size(1, 4), size(4, 16, WHOLE))


GPUS = st.sampled_from([None, WHOLE, *(mig(profile.name) for profile in CARD.profiles[:-1])])


@given(st.lists(st.tuples(st.floats(0, 40), st.floats(0, 300), GPUS), min_size=1, max_size=12))
def test_a_few_notebook_sizes_cover_every_notebook(uses):
    def covers(offer, cores, gib, gpu):
        if (offer.gpu is None) != (gpu is None) or offer.cpu_request_cores < cores - 1e-9:
            return False
        have, want = (CARD.profile(held.profile or "7g.40gb") if held else None for held in (offer.gpu, gpu))
        enough = gpu is None or (have.sms >= want.sms and have.usable_mib >= want.usable_mib)
        return enough and offer.memory_limit_bytes >= gib * GIB

    offers = evaluated(*(notebook(index, *use) for index, use in enumerate(uses)))[1].notebook_sizes
    assert len(offers) <= 4
    assert all(any(covers(offer, *use) for offer in offers) for use in uses)


def other_gpu(memory_mib, compute, bandwidth=None, *, advised=WHOLE, nodes=None, **fields):
    need = GpuNeed(memory_mib=memory_mib, compute_share=compute, bandwidth_share=bandwidth)
    fields = {"gpu_model": "H100-80GB-SXM", "outcomes": {"performance": Outcome(gpu_need=need)}} | fields
    done = one(entry(size(1, 4, WHOLE), size(1, 4, advised), **fields), rates=built_in_prices(), nodes=nodes)
    return next(
        ((other.gpu_model, other.gpu.profile) for other in done.alternatives if other.type == "gpu-type"),
        None,
    )


def test_the_cheapest_card_with_enough_memory_compute_and_bandwidth_is_named():
    assert other_gpu(8000, 0.05) == ("T4", None)
    assert other_gpu(20000, 0.05) == ("L4", None)
    assert other_gpu(8000, 0.05, 0.15) == ("A10G", None)
    assert other_gpu(30000, 0.25) == ("A100-40GB", None)
    assert other_gpu(8000, 0.9) is None


def test_a_gpu_in_the_cluster_comes_before_one_in_the_price_list():
    assert other_gpu(8000, 0.05, nodes=[node({WHOLE_GPU: 1}, product="NVIDIA-L4")]) == ("L4", None)
    assert other_gpu(8000, 0.05, nodes=[node({"nvidia.com/mig-2g.10gb": 1})]) == ("A100-40GB", "2g.10gb")


def test_no_card_is_named_that_is_hardly_cheaper_than_the_slice_or_for_a_gpu_that_is_kept():
    assert other_gpu(3000, 0.05, advised=mig("1g.5gb"), gpu_model="A100-40GB") is None
    assert other_gpu(8000, 0.05, findings=(Finding(code="distributed", message="x", keeps=("gpu",)),)) is None


def test_the_quota_holds_every_notebook_at_its_suggested_size():
    seen = {"cpu_peak_cores": 0.2, "memory_peak_bytes": 3 * GIB}
    names = "abcdef"
    entries = [
        entry(size(4, 16), size(0.25, 3.5), name=name, kind="Notebook", lifecycle="interactive", seen=seen)
        for name in names
    ]
    summary = evaluated(*entries, pods={name: [ran(100, 100)] for name in names})[1]
    assert summary.notebook_sizes == (size(1, 4),)
    assert summary.resource_quota == {"requests.cpu": "8", "requests.memory": "29Gi"}  # six, and 20% more
