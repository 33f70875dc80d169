"""A MIG slice that its node time-slices is shared, like a time-sliced card."""

from collectors.attribution.pods import resolve_gpu
from models.kube.nodes import Node
from models.sizes import Gpu, Share, Size

SLICE = Size(gpu=Gpu(resource="nvidia.com/mig-1g.5gb", count=1, profile="1g.5gb"))


def on_node(replicas):
    labels = {"nvidia.com/mig-1g.5gb.replicas": replicas}
    return resolve_gpu(SLICE, Node(name="a", labels=labels, gpus={"nvidia.com/mig-1g.5gb": 28}), ())


def test_a_pod_on_a_time_sliced_slice_holds_a_share_of_it():
    assert on_node("4").gpu == SLICE.gpu.model_copy(update={"share": Share(by="time-slicing", fraction=0.25)})


def test_a_slice_with_one_replica_or_on_an_unknown_node_stays_exclusive():
    assert on_node("1") == resolve_gpu(SLICE, None, ()) == SLICE
