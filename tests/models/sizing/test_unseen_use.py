"""Use that utilisation and the peak so far do not show."""

import numpy as np
import pytest

from models.kube.nodes import Node
from models.quantities import GIB
from models.sizes import Size
from models.usage.workloads import ContainerCommand
from tests.models.sizing.builders import (
    DAY,
    END,
    HOUR,
    ROOMY,
    WHOLE,
    advise,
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

FOUR = WHOLE.model_copy(update={"count": 4})


@pytest.mark.parametrize(
    "device",
    [
        card(0, model="Tesla T4", gpu_encoder_peak=0.98),
        card(0.03, model="Tesla T4", gpu_encoder_peak=0.98),
        card(gpu_decoder_peak=0.9),
        card(0, gpu_decoder_peak=0.9, dram_peak=0.3, power_mean=250),
    ],
)
def test_a_card_that_encodes_or_decodes_is_not_idle_shared_or_sliced(device):
    entry = advise(pod(device))
    assert gpu_is_kept(entry, "gpu-video") and not entry.alternatives
    assert not codes(entry) & {"gpu-idle", "gpu-unused", "no-mig", "signals-disagree"}


def test_an_encoder_that_stopped_long_ago_is_idle_since_then():
    entry = advise(pod(card(0, gpu_encoder_peak=spike(np.nan, 0.9, at=DAY - 1))))
    assert entry.observed.gpu_idle_hours == 24


def test_a_card_that_only_decodes_is_not_one_too_many():
    cards = [card(0.5), *(card(0, 500, index=index, gpu_decoder_peak=0.6) for index in (1, 2, 3))]
    entry = advise(pod(*cards), gpu=FOUR)
    assert not entry.alternatives and "Unused" not in message(entry, "distributed")


@pytest.mark.parametrize(
    ("program", "code"),
    [
        (ContainerCommand(environment={"NVIDIA_DRIVER_CAPABILITIES": "compute,graphics"}), "gpu-graphics"),
        (ContainerCommand(environment={"NVIDIA_DRIVER_CAPABILITIES": "all"}), "gpu-graphics"),
        (ContainerCommand(environment={"MUJOCO_GL": "egl"}), "gpu-graphics"),
        (ContainerCommand(image="example/isaac-sim:4"), "gpu-graphics"),
        (ContainerCommand(environment={"NVIDIA_DRIVER_CAPABILITIES": "compute,video"}), "gpu-video"),
        (ContainerCommand(arguments=("ffmpeg", "-c:v", "h264_nvenc")), "gpu-video"),
    ],
)
def test_a_container_set_up_for_graphics_or_video_keeps_its_card(program, code):
    assert gpu_is_kept(advise(pod(card()), program=program), code)


def test_plain_compute_is_still_sliced_and_a_slice_with_engines_is_kept():
    program = ContainerCommand(environment={"NVIDIA_DRIVER_CAPABILITIES": "compute,utility"})
    assert profiles(advise(pod(card()), program=program)) == ("1g.5gb", "1g.5gb")
    assert gpu_is_kept(advise(pod(card(0.95, profile="1g.5gb+me")), gpu=mig("1g.5gb+me")), "gpu-video")


def climbing(start, end, buckets=2 * DAY):
    return np.linspace(start, end, buckets) * np.random.default_rng(0).uniform(0.99, 1.01, buckets)


@pytest.mark.parametrize(
    "gib",
    [
        climbing(1, 5),
        np.append(np.ones(10 * DAY), climbing(1, 5)),
        climbing(1, 5, 3 * HOUR),
        climbing(4, 5, 14 * DAY),
    ],
)
def test_memory_that_is_still_climbing_is_named_and_not_cut(gib):
    entry = advise(pod(gib=gib, buckets=len(gib)))
    assert entry.cost.memory_limit_bytes == entry.performance.memory_limit_bytes == ROOMY.memory_limit_bytes
    assert "is still rising by" in message(entry, "memory-growing")
    assert entry.cost.cpu_request_cores < 2


def test_the_trend_is_given_and_no_limit_is_added_in_its_way():
    entry = advise(pod(gib=np.linspace(1, 5, 2 * DAY)), current=Size(memory_request_bytes=GIB))
    assert "from 1Gi to 5Gi in 2 days, and is still rising by 2.01Gi a day" in message(
        entry, "memory-growing"
    )
    assert entry.cost.memory_request_bytes > 5 * GIB and entry.cost.memory_limit_bytes is None


@pytest.mark.parametrize(
    "pods",
    [
        [pod(gib=np.minimum(climbing(1, 12), 5))],  # levelled off
        [pod(gib=np.repeat([1, 5], DAY))],  # one step
        [pod(gib=3 + np.sin(np.linspace(np.pi / 2, 4.5 * np.pi, 2 * DAY)))],  # a daily cycle, at its top
        [pod(gib=climbing(1, 5), ended=DAY)],  # a run that has ended
        [pod(gib=8, name="old", ended=DAY), pod(gib=climbing(1, 5, DAY), buckets=DAY)],  # warming up
    ],
)
def test_other_shapes_are_no_trend(pods):
    assert "memory-growing" not in codes(advise(*pods))


def test_climbing_gpu_memory_keeps_the_card():
    assert gpu_is_kept(advise(pod(card(mib=climbing(1000, 4000)))), "memory-growing")


def test_a_crash_looping_pod_holds_its_card_between_restarts():
    looping = pod(card(0), series={"running_seconds": 45, "restarts": 3})
    seen = advise(looping).observed
    assert (seen.running_hours, seen.waiting_hours) == (2.4, 45.6)


@pytest.mark.parametrize(("hours", "held"), [(30, 30), (9000, 360), (-5, 0)])
def test_a_pod_that_never_starts_holds_its_card_inside_the_window(hours, held):
    stuck = pod(buckets=0, waiting_reason="ImagePullBackOff", waiting_since=END - hours * 3600)
    entry = advise(stuck, gpu=WHOLE)
    assert entry.observed.waiting_hours == held
    assert ("not-running" in codes(entry)) == bool(held)


def test_a_gap_between_two_lives_of_a_pod_is_not_held():
    running = np.repeat([900, np.nan, 900], 2 * DAY // 3)
    assert advise(pod(card(), series={"running_seconds": running})).observed.waiting_hours == 0


def test_a_kill_at_an_impossible_limit_is_sized_from_use():
    entry = advise(pod(series={"oom_limit": spike(np.nan, 2.0**63)}), current=Size(memory_request_bytes=GIB))
    assert entry.cost.memory_request_bytes == 5 * GIB


@pytest.mark.parametrize("label", ["5", "999999"])
def test_a_slice_size_on_a_node_that_makes_no_sense_is_ignored(label):
    labels = {"nvidia.com/gpu.product": "NVIDIA-A100-SXM4-40GB", "nvidia.com/mig-1g.5gb.memory": label}
    for mib, profile in ((3000, "1g.5gb"), (6000, "1g.10gb")):
        entry = size(workload(pod(card(mib=mib))), nodes=(Node(name="a", labels=labels),))
        assert entry.cost.gpu.profile == profile


def test_newer_cards_are_known_and_no_slice_is_guessed():
    assert profiles(advise(pod(card(model="NVIDIA GB200")))) == ("1g.23gb", "1g.23gb")
    for name in ("NVIDIA B300 SXM6 AC", "NVIDIA GB300", "NVIDIA H20", "NVIDIA H800", "NVIDIA A800-SXM4-80GB"):
        assert gpu_is_kept(advise(pod(card(model=name))), "slices-unknown")
    geforce = [f"NVIDIA GeForce RTX {model}" for model in ("4090", "4090 D", "3080 Ti")]
    for name in ("NVIDIA L40", "NVIDIA RTX A6000", "GeForce GTX 1080 Ti", *geforce):
        assert gpu_is_kept(advise(pod(card(model=name))), "no-mig")
