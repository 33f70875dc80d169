"""Whether advice for a claimed GPU could run today, and what a plan makes of DRA's nodes."""

import pytest

from collectors.attribution.claims import claim_of
from models.devices.resource_slices import DraGpu
from models.planning.planner import make_plan
from models.sizes import Gpu, Share
from tests.models.costs.advice import OPTIONS, WHOLE, entry, evaluated, node, report, size
from tests.models.costs.test_admission import quota, verdict

SLICES_QUOTA = "mig.nvidia.com.deviceclass.resource.k8s.io/devices"


def claimed(profile=None):
    return Gpu(resource="resource-claim", count=1, profile=profile, share=Share(by="dra", fraction=1))


def to_slice(**fields):
    return entry(size(4, 16, claimed()), size(1, 4, claimed("1g.5gb")), **fields)


def dra_node(free=1, product="NVIDIA A100-SXM4-40GB", **fields):
    layout = {"1g.5gb": 7}
    card = DraGpu(product=product, slices=layout, offers=layout, free={"1g.5gb": free}, in_use=free < 7)
    return node(dra_gpus=(card,), **fields)


@pytest.mark.parametrize(
    ("nodes", "replicas", "expected"),
    [
        ([dra_node()], 1, "now"),
        ([dra_node()], 2, "blocked"),
        ([dra_node(free=0), node({"nvidia.com/mig-1g.5gb": 7})], 1, "blocked"),
        ([dra_node(product="NVIDIA H100 80GB HBM3")], 1, "blocked"),
        ([dra_node(unschedulable=True), node()], 1, "blocked"),
        ([node()], 1, "unknown"),
    ],
)
def test_a_claim_needs_free_devices_of_its_card_in_a_resource_slice(nodes, replicas, expected):
    assert verdict(to_slice(replicas=replicas), nodes=nodes)[0] == expected


def test_a_free_device_is_promised_once():
    savings = evaluated(to_slice(), to_slice(name="other"), nodes=[dra_node()])[1].totals.savings["cost"]
    assert savings.gpu_hours_now == pytest.approx(savings.gpu_hours / 2, abs=0.01) and savings.gpu_hours > 0


@pytest.mark.parametrize(("used", "expected"), [("1", "now"), ("2", "blocked")])
def test_a_quota_on_the_class_of_slices_must_have_room(used, expected):
    quotas = [quota({SLICES_QUOTA: "2"}, {SLICES_QUOTA: used})]
    assert verdict(to_slice(), nodes=[dra_node()], resource_quotas=quotas)[0] == expected


def test_a_queued_claim_is_not_promised():
    assert verdict(to_slice(where={"queue": "jobs"}), nodes=[dra_node()])[0] == "unknown"


def test_a_plain_request_that_dra_serves_needs_no_card_in_a_plan():
    nodes = (dra_node(name="dra"), node({"nvidia.com/gpu": 1}, name="plugin"))
    assert claim_of(None, WHOLE, nodes[1]) is None
    mapped = entry(size(4, 16, WHOLE), replicas=3, claim=claim_of(None, WHOLE, nodes[0]))
    plan = make_plan(report(mapped).model_copy(update={"nodes": nodes}), "cost", OPTIONS.catalog)
    assert (plan.gpus_before, plan.gpus_after, plan.order) == (1, 1, ())
    assert "does-not-fit" not in {finding.code for finding in plan.findings}
