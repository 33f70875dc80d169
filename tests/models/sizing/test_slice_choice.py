import numpy as np
import pytest
import yaml

from models.kube.nodes import Node
from models.kube.owners import Target
from models.kube.placement import Placement
from models.sizes import Gpu, Share
from tests.models.sizing.builders import (
    DAY,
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
    workload,
)

PRODUCT = {"nvidia.com/gpu.product": "NVIDIA-A100-SXM4-40GB"}


def steps(entry, model):
    return " ".join(step.text for step in entry.steps if step.resource == "gpu" and step.model == model)


@pytest.mark.parametrize("bandwidth", [None, 0.03])
@pytest.mark.parametrize(
    ("busy", "mib", "profile"),
    [
        (0.05, 3000, "1g.5gb"),
        (0.05, 4950, "1g.10gb"),
        (0.05, spike(3000, 8000), "1g.10gb"),
        (0.05, spike(3000, 30000), None),
        (0.18, 3000, "2g.10gb"),
        (0.28, 3000, "3g.20gb"),
        (0.9, 3000, None),
    ],
)
def test_both_models_take_the_smallest_profile_that_covers_the_need(busy, mib, profile, bandwidth):
    entry = size(workload(pod(card(busy, mib, dram_peak=bandwidth))), max_slowdown=0.5)
    assert entry.cost.gpu == entry.performance.gpu == (mig(profile) if profile else WHOLE)


def test_each_model_says_why_the_next_size_down_fails():
    entry = advise(pod(card(0.05, 4950)))
    assert "Not 1g.5gb: its 4,864 MiB of usable memory is less than 5,454" in steps(entry, "cost")
    assert "Not 1g.5gb: its 4,864 MiB of usable memory is less than 5,602" in steps(entry, "performance")


def test_memory_bandwidth_can_decide_the_slice():
    assert profiles(advise(pod(card(0.06, dram_peak=0.18)))) == ("1g.10gb", "1g.10gb")


def test_the_hottest_replica_decides():
    assert profiles(advise(pod(card()), pod(card(0.05, 12000), name="app-1"))) == ("3g.20gb", "3g.20gb")


def test_compute_is_judged_over_active_time():
    busy = np.where(np.arange(2 * DAY) >= 2 * DAY - 4, 0.95, 0)
    assert profiles(advise(pod(card(busy)))) == (None, None)


def test_performance_keeps_the_card_for_bursts_that_a_slice_would_slow():
    peaks = np.where(np.arange(2 * DAY) % 4 == 0, 1.0, 0.05)
    subject = workload(pod(card(0.06, gpu_peak=peaks)))
    assert profiles(size(subject)) == ("1g.5gb", None)
    assert profiles(size(subject, max_slowdown=0.5)) == ("1g.5gb", "3g.20gb")


def test_sm_activity_is_preferred_to_time_busy_and_the_slowdown_is_shown():
    entry = advise(pod(card(0.9, sm_peak=0.2, dram_peak=0.05)))
    assert profiles(entry) == ("2g.10gb", None)
    slowdown = entry.outcome("cost").slowdown
    assert 1 < slowdown.low < slowdown.expected < slowdown.high


def test_a_share_that_makes_a_run_no_cheaper_is_not_advised():
    slow = pod(card(1.0, 18000, sm_peak=0.1))
    assert size(workload(slow), sharing="hami").cost.gpu.share.compute_percent == 15
    entry = size(workload(slow, lifecycle="batch"), sharing="hami")
    assert entry.cost.gpu.share.compute_percent == 30
    assert "cost no less" in steps(entry, "cost")


def test_performance_stays_within_the_slowdown_that_the_user_allows():
    subject = workload(pod(card(0.4, dram_peak=0.1)))
    assert profiles(size(subject)) == ("4g.20gb", None)
    allowed = size(subject, max_slowdown=0.5)
    assert profiles(allowed) == ("4g.20gb", "4g.20gb")
    assert 1.1 < allowed.outcome("performance").slowdown.high <= 1.5


@pytest.mark.parametrize(
    ("held", "busy", "mib", "profile"),
    [
        ("1g.5gb", 0.99, 3000, "2g.10gb"),
        ("1g.5gb", 1.05, 3000, "2g.10gb"),
        ("1g.5gb", 0.3, 4800, "1g.10gb"),
        ("1g.5gb", 0.85, 4400, "1g.5gb"),
        ("4g.20gb", 0.99, 3000, None),
        ("3g.20gb", 0.1, 3000, "1g.5gb"),
        ("7g.40gb", 0.95, 30000, None),
    ],
)
def test_slices_move_up_and_down(held, busy, mib, profile):
    entry = advise(pod(card(busy, mib, profile=held)), gpu=mig(held))
    assert entry.cost.gpu == entry.performance.gpu == (mig(profile) if profile else WHOLE)


def test_a_plateau_at_one_part_in_g_may_be_saturation():
    assert gpu_is_kept(advise(pod(card(0.33, profile="3g.20gb")), gpu=mig("3g.20gb")), "slice-plateau")


@pytest.mark.parametrize(
    ("labels", "stated", "resource"),
    [
        (None, None, "nvidia.com/mig-1g.5gb"),
        (None, "single", "nvidia.com/gpu"),
        (PRODUCT | {"nvidia.com/mig.strategy": "single"}, "mixed", "nvidia.com/gpu"),
        (PRODUCT | {"nvidia.com/mig.strategy": "mixed"}, None, "nvidia.com/mig-1g.5gb"),
        ({"cloud.google.com/gke-accelerator": "nvidia-tesla-a100"}, None, "nvidia.com/gpu"),
    ],
)
def test_the_resource_is_spelt_as_the_nodes_strategy_spells_it(labels, stated, resource):
    nodes = labels and (Node(name="n", labels=labels),)
    entry = size(workload(pod(card(), node="n")), nodes=nodes, mig_strategy=stated)
    assert entry.cost.gpu == Gpu(resource=resource, count=1, profile="1g.5gb")


def test_a_slice_under_the_single_strategy_grows_under_the_same_name():
    held = Gpu(resource="nvidia.com/gpu", count=1, profile="1g.5gb")
    entry = advise(pod(card(1, profile="1g.5gb")), gpu=held)
    assert entry.cost.gpu == Gpu(resource="nvidia.com/gpu", count=1, profile="2g.10gb")


def test_a_nodes_own_figure_for_usable_memory_beats_the_catalogue():
    nodes = (Node(name="other", labels=PRODUCT | {"nvidia.com/mig-1g.5gb.memory": "3300"}),)
    assert profiles(size(workload(pod(card())), nodes=nodes)) == ("1g.10gb", "1g.10gb")


def test_shares_of_an_earlier_model_of_card_are_not_used():
    before = pod(card(0.9, model="Tesla T4"), name="old", ended=2 * DAY)
    assert profiles(advise(before, pod(card()))) == ("1g.5gb", "1g.5gb")
    assert gpu_is_kept(advise(pod(card(0.9, model="NVIDIA A30"), name="other"), pod(card())), "mixed-gpus")


def test_a_card_without_mig_is_kept_and_offered_a_fraction_and_time_slicing():
    entry = advise(pod(card(0.1, 4000, model="NVIDIA L4")))
    assert gpu_is_kept(entry, "no-mig")
    fraction, slicing = entry.alternatives
    assert fraction.gpu.share.fraction == 0.25  # 4,576 of the 22,112 MiB that the driver leaves
    assert "nvidia.com/gpumem: 4608 and nvidia.com/gpucores: 15" in fraction.message
    assert "replicas: 4" in slicing.message
    assert "isolates neither" in slicing.message
    config = yaml.safe_load(slicing.config)["sharing"]["timeSlicing"]
    assert config["resources"] == [{"name": "nvidia.com/gpu", "replicas": 4}] and config["renameByDefault"]
    assert not advise(pod(card(0.9, model="NVIDIA L4"))).alternatives


def test_a_fraction_is_what_to_set_only_under_a_scheduler_that_grants_it():
    fields = {"target": Target(api_version="apps/v1")}
    under_kai = size(
        workload(pod(card()), placement=Placement(scheduler="kai-scheduler"), **fields), sharing="kai"
    )
    assert under_kai.cost.gpu == Gpu(resource="gpu-fraction", count=1, share=Share(by="kai", fraction=0.1))
    assert "enforces neither" in message(under_kai, "gpu-fraction")
    elsewhere = size(workload(pod(card()), **fields), sharing="kai")
    assert elsewhere.cost.gpu == mig("1g.5gb")
    assert [each.type for each in elsewhere.alternatives] == ["fraction"]


def test_a_fraction_with_figures_of_its_own_is_resized_in_its_own_terms():
    held = Gpu(
        resource="nvidia.com/gpu", count=1, share=Share(by="hami", memory_mib=20000, compute_percent=50)
    )
    assert advise(pod(card()), gpu=held).cost.gpu.share == Share(
        by="hami", memory_mib=3584, compute_percent=10
    )
    held = Gpu(resource="gpu-fraction", count=1, share=Share(by="runai", fraction=0.1))
    assert advise(pod(card(0.05, 4050)), gpu=held).cost.gpu.share == Share(by="runai", fraction=0.15)


def test_a_dra_claim_is_recognised_and_kept():
    held = Gpu(resource="resource-claim", count=1, share=Share(by="dra"))
    entry = advise(pod(card()), gpu=held)
    assert gpu_is_kept(entry, "gpu-claim")
    assert "1g.5gb" in message(entry, "gpu-claim")
    assert codes(advise(pod(), gpu=held)) == {"gpu-claim"}


@pytest.mark.parametrize("sharing", ["hami", "kai"])
def test_a_fraction_has_a_slowdown_and_performance_holds_it_to_the_most_allowed(sharing):
    subject = workload(pod(card(0.4)))
    entry = size(subject, sharing=sharing, max_slowdown=0)
    assert entry.cost.gpu.share and entry.performance.gpu == entry.current.gpu
    assert entry.outcome("cost").slowdown.high == 1.3  # 0.4 x (1 / 0.5 - 1) is added, and 0.1 was spare
    assert entry.outcome("cost").request_slowdown == 2
    assert size(subject, sharing=sharing, max_slowdown=1).performance.gpu.share


def test_a_cap_rises_until_rare_bursts_are_not_too_slow():
    peaks = spike(0.05, 0.6, slice(0, 40))
    entry = size(workload(pod(card(0.05, gpu_peak=peaks))), sharing="hami")
    assert (entry.cost.gpu.share.compute_percent, entry.performance.gpu.share.compute_percent) == (10, 45)


def test_a_fraction_for_a_pod_whose_scheduler_is_unknown_says_which_it_needs():
    assert "schedulerName: kai-scheduler" in message(
        size(workload(pod(card())), sharing="kai"), "gpu-fraction"
    )


def test_a_fraction_offered_as_an_alternative_says_if_it_is_too_slow():
    assert "longer, and 10% is allowed" in advise(pod(card(0.4, model="NVIDIA L4"))).alternatives[0].message


def test_performance_gives_half_a_card_where_only_two_such_pods_fit():
    entry = size(workload(pod(card(0.05, 15000, model="NVIDIA L40S"))), sharing="hami")
    assert (entry.cost.gpu.share.memory_mib, entry.performance.gpu.share.memory_mib) == (16128, 22112)


@pytest.mark.parametrize("sharing", ["hami", "kai"])
@pytest.mark.parametrize("mib", range(1000, 30000, 1700))
def test_a_fraction_covers_the_need_and_is_kept_once_it_is_taken(sharing, mib):
    used = pod(card(0.07, mib, model="NVIDIA L40S"))
    entry = size(workload(used), sharing=sharing)
    gpu = entry.performance.gpu
    assert (gpu.share.memory_mib or gpu.share.fraction * 44225) >= entry.outcome(
        "performance"
    ).gpu_need.memory_mib
    assert advise(used, gpu=gpu).performance.gpu == gpu


def hami(mib, percent):
    return Gpu(
        resource="nvidia.com/gpu", count=1, share=Share(by="hami", memory_mib=mib, compute_percent=percent)
    )


@pytest.mark.parametrize(("hours", "percent"), [(0.5, 20), (1, 40)])
def test_a_pod_that_its_cap_held_back_for_an_hour_gets_twice_the_cap_and_keeps_that(hours, percent):
    busy = np.full(8 * DAY, 0.03)
    busy[-20 : -20 + int(hours * 4)] = 0.2
    subject = workload(pod(card(busy, model="NVIDIA L40S"), buckets=8 * DAY), gpu=hami(3584, 20))
    subject = applied(subject, subject.current)
    advised = size(subject).cost
    assert advised.gpu == hami(3584, percent) == size(applied(subject, advised)).cost.gpu


def test_a_fraction_that_its_owner_left_uncapped_grows_without_a_cap():
    share = advise(pod(card(0.05, 4000, model="NVIDIA L40S")), gpu=hami(4096, None)).performance.gpu.share
    assert share.memory_mib > 4096 and share.compute_percent is None
