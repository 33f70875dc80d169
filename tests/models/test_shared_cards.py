"""How nodes and pods show that they share cards, and how those cards are counted."""

import pytest

from models.capacity.cards import cards_in_use, cards_of, devices_held
from models.devices.catalog import load_catalog
from models.kube.nodes import bound_pod_of, read_node
from models.kube.scheduling import ClusterState
from tests.scenarios import manifests
from tests.servers.nodes import gpu_node, hami_node

REGISTER, WHOLE = "hami.io/node-nvidia-register", {"nvidia.com/gpu": 1}


def registered(text):
    node = hami_node("n", gpus=2)
    node["metadata"]["annotations"] = {} if text is None else {REGISTER: text}
    return node


def pod(name, namespace="ml0", node="n", **fields):
    made = manifests.pod(namespace, name, node=node, **fields)
    made["metadata"]["uid"] = name
    return made


def under_hami(name, card, mib=None, cores=100, node="n"):
    limits = WHOLE | {"nvidia.com/gpucores": cores} | ({"nvidia.com/gpumem": mib} if mib else {})
    given = {"hami.io/vgpu-devices-allocated": f"GPU-{card},NVIDIA,{mib or 46068},{cores}:;"}
    return pod(name, node=node, limits=limits, annotations=given)


def in_use(node, *pods):
    read = read_node(node).model_copy(update={"occupants": tuple(map(bound_pod_of, pods))})
    return cards_in_use(cards_of(read, load_catalog()), devices_held(read))


@pytest.mark.parametrize(
    ("text", "memory_mib"),
    [
        ('[{"id":"a","devmem":46068},{"id":"b","devmem":46068,"mode":"hami-core"}]', 46068),
        ("a,10,46068,100,NVIDIA L40S,0,true:b,10,46068,100,NVIDIA L40S,0,true,1,hami-core:", 46068),
        ("[not json", None),
        ("[1]", None),
        (None, None),
    ],
)
def test_hami_is_known_by_each_form_of_its_list_or_else_by_its_label(text, memory_mib):
    sharing = read_node(registered(text)).sharing
    assert (sharing.by, sharing.cards, sharing.memory_mib) == ("hami", 2, memory_mib)


@pytest.mark.parametrize(
    "node",
    [
        gpu_node("n", "L40S", labels={"gpu": "on"}),
        gpu_node("n", "L40S", time_slices=4, labels={"gpu": "on"}),
        registered('[{"id":"a","devmem":40960,"mode":"mig"}]'),
    ],
)
def test_a_label_alone_time_slicing_and_hamis_own_mig_are_no_fractions(node):
    assert read_node(node).sharing is None


def test_the_count_goes_by_the_cards_that_hami_gave_and_not_by_what_would_fit():
    node, whole = hami_node("n", gpus=4), under_hami("whole", 3)
    assert in_use(node, whole, *(under_hami(f"p{n}", 0, 4096, 10) for n in range(3))) == 2
    assert in_use(node, whole, *(under_hami(f"p{n}", n, 4096, 10) for n in range(3))) == 4


def test_a_card_of_kai_counts_once_with_its_reservation_and_its_fractions():
    node = gpu_node("n", "L40S", 4)
    reservations = [pod(f"r{n}", "kai-resource-reservation", limits=WHOLE) for n in range(2)]
    fractions = [
        pod(f"p{n}", annotations={"gpu-memory": "4000"}, labels={"runai-gpu-group": f"g{n % 2}"})
        for n in range(3)
    ]
    assert (
        in_use(node, *reservations, *fractions)
        == in_use(node, *fractions)
        == in_use(node, *reservations)
        == 2
    )


@pytest.mark.parametrize("text", ["a lot", "-1", "7", "nan", ""])
def test_a_fraction_that_makes_no_sense_is_none(text):
    assert not bound_pod_of(pod("p", annotations={"gpu-fraction": text})).shares_a_card


def test_the_engine_finds_room_by_the_card_although_hami_offers_each_ten_times():
    state = ClusterState([hami_node("n", gpus=2)], [under_hami("a", 0), under_hami("b", 1, 30000, 50)])
    asked = {"whole": (None, 100), "large": (20000, 10), "busy": (4096, 60), "small": (16000, 50)}
    fitting = [
        name for name, size in asked.items() if state.copy().place(under_hami(name, 0, *size, None), None)
    ]
    assert fitting == ["small"]
    state.remove(under_hami("b", 1, 30000, 50))
    assert state.place(under_hami("whole", 0, node=None), None)
