"""Which GPUs a container's DRA claims stand for, and which devices ResourceSlices have free."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.devices import dra_driver
from models.devices.claims import Claimed, DraObjects, resolve_claims
from models.devices.resource_slices import gpus_by_node, published_gpus
from tests.scenarios import dra, manifests
from tests.scenarios.dra import ATTRIBUTES, asking, request

CHANNEL = request("compute-domain-default-channel.nvidia.com", name="channel")
NIC = request("rdma", name="nic")
EITHER = {"name": "gpu", "firstAvailable": [asking(profile="3g.20gb", name="slice"), asking(name="card")]}
DEVICES = [dra.whole(0), dra.whole(1), dra.mig(2, "3g.20gb"), dra.mig(2, "1g.5gb", 4)]


def by_name(*objects):
    return {item["metadata"]["name"]: item for item in objects}


def resolve(*requests, allocated=(), tenant=False, edit=None, objects=None, **devices):
    pod = manifests.template(**dra.claiming(devices="mine"))
    pod["status"] = {"resourceClaimStatuses": [{"name": "devices", "resourceClaimName": "made"}]}
    if edit:
        edit(pod["spec"])
    readable = {
        "classes": None if tenant else by_name(*dra.classes()),
        "published": published_gpus([] if tenant else [dra.resource_slice("dra-0", DEVICES)]),
        "claims": by_name(dra.claim("made", *requests, allocated=allocated)) if allocated else {},
        "templates": by_name(dra.template("mine", *requests, **devices)),
    }
    return resolve_claims(pod["spec"]["containers"][0], pod, DraObjects(**readable | (objects or {})))


def held(claimed):
    return claimed.gpu.count, claimed.gpu.profile, claimed.gpu.share.fraction


@pytest.mark.parametrize("tenant", [False, True])
@pytest.mark.parametrize(
    ("requests", "allocated", "expected"),
    [
        ([request()], [], (1, None, 1)),
        ([request(), CHANNEL], [], (1, None, 1)),
        ([request(count=4)], [], (4, None, 1)),
        ([request(), request(name="second")], [], (2, None, 1)),
        ([request(profile="1g.5gb")], [], (1, "1g.5gb", 1)),
        ([request(), request(profile="1g.5gb", name="small")], [], (2, None, None)),
        ([request("mig.nvidia.com")], [], (1, None, None)),
        ([request("mig.nvidia.com")], [("gpu", "gpu-2-mig-3g20gb-19-0")], (1, "3g.20gb", 1)),
        ([request(allocationMode="All")], [], (1, None, None)),
        ([request(allocationMode="All")], [("gpu", "gpu-0"), ("gpu", "gpu-1")], (2, None, 1)),
        ([EITHER], [], (1, None, None)),
        ([EITHER], [("gpu/card", "gpu-0")], (1, None, 1)),
        ([EITHER], [("gpu/slice", "gpu-2-mig-3g20gb-19-0")], (1, "3g.20gb", 1)),
        ([request("a100"), NIC], [("gpu", "gpu-0"), ("nic", "eth1", {"driver": "dra.net"})], (1, None, 1)),
        ([{"name": "gpu", **asking(profile="2g.10gb")}], [], (1, "2g.10gb", 1)),  # v1beta1
    ],
)
def test_a_claim_gives_its_count_and_profile_or_is_unknown(requests, allocated, expected, tenant):
    claimed = resolve(*requests, allocated=allocated, tenant=tenant)
    assert (claimed.gpu.resource, claimed.gpu.share.by) == ("resource-claim", "dra")
    assert held(claimed) == expected
    if expected[0] > 1 or (expected[2] is None and requests != [request("mig.nvidia.com")]):
        assert claimed.claim.kept_because


@pytest.mark.parametrize("asked", [NIC, CHANNEL, request(adminAccess=True)])
def test_other_devices_and_admin_access_are_no_gpu(asked):
    assert resolve(asked) == Claimed(None, None)


def test_a_container_gets_only_the_request_that_it_names():
    def only(name):
        return lambda spec: spec["containers"][0]["resources"]["claims"][0].update(request=name)

    assert resolve(request(count=2), NIC, edit=only("nic")).gpu is None
    assert held(resolve(request(count=2), request(name="one"), edit=only("one"))) == (1, None, 1)


def test_those_who_share_a_claim_add_up_to_its_devices():
    pod = manifests.template(**dra.claiming(shared=["ours"]))
    objects = DraObjects(claims=by_name(dra.claim("ours", request(), allocated=[("gpu", "gpu-0")], pods=4)))
    claimed = resolve_claims(pod["spec"]["containers"][0], pod, objects)
    assert held(claimed) == (1, None, 0.25) and "ResourceClaim ours" in claimed.claim.kept_because
    twins = resolve(request(), edit=lambda spec: spec["containers"].append(spec["containers"][0]))
    assert held(twins) == (1, None, 0.5)
    part = resolve(request(), allocated=[("gpu", "gpu-0", {"consumedCapacity": {"memory": "8Gi"}})])
    assert (part.gpu.share.memory_mib, part.gpu.share.fraction) == (8192, None)


@pytest.mark.parametrize(
    ("asked", "options", "reason"),
    [
        (request(), {"objects": {"templates": None}}, "may not list ResourceClaimTemplates"),
        (request(), {"objects": {"templates": {}}}, "ResourceClaimTemplate mine does not exist"),
        (request("a100"), {"tenant": True}, "DeviceClass a100 cannot be read"),
        (
            request("a100"),
            {"tenant": True, "allocated": [("gpu", "gpu-0")]},
            "DeviceClass a100 are not known",
        ),
        (request("typo"), {}, "DeviceClass typo does not exist"),
        (request("vfio.gpu.nvidia.com"), {}, "more than the model"),
        (request("gpu.nvidia.com", f"{ATTRIBUTES}.uuid == 'GPU-0'"), {}, "more than the model"),
        (request(), {"constraints": [{"matchAttribute": "example.com/pcie"}]}, "constraint"),
        (request(), {"config": [{"requests": ["gpu"], "opaque": {"driver": dra.DRIVER}}]}, "configures"),
        (
            request(),
            {"edit": lambda spec: spec.update(initContainers=spec["containers"])},
            "another container",
        ),
        (request(), {"objects": {"classes": by_name(dra.classes()[0])}}, "no DeviceClass mig.nvidia.com"),
    ],
)
def test_what_no_template_can_be_written_for_is_kept_with_the_reason(asked, options, reason):
    claim = resolve(asked, **options).claim
    assert reason in claim.kept_because and not claim.spec


def test_selectors_for_the_model_of_card_outlast_the_size():
    least = f"device.capacity['{dra.DRIVER}'].memory.compareTo(quantity('30Gi')) >= 0"
    either = f"{ATTRIBUTES}.architecture == 'Ampere' || {ATTRIBUTES}.brand == 'a && b'"
    claim = resolve(request("a100", least, either)).claim
    assert claim.card_selectors == (f"{ATTRIBUTES}.productName.contains('A100')", either)


@pytest.mark.parametrize(
    "text", ["{0} || true", "true ? {0} : false", "!({0})", "true // && {0}", "({0}) == false"]
)
def test_a_profile_that_a_selector_only_mentions_is_not_taken_as_fixed(text):
    expression = text.format(f"{ATTRIBUTES}.profile == '1g.5gb'")
    assert "profile" not in dra_driver.stated_values(dra_driver.terms_of(dra.selectors(expression)))


@given(st.lists(st.sampled_from(["a == 'x && y'", "(b || c && d)", 'e("\\"&&")', "f[0] > 1"]), min_size=1))
def test_an_expression_splits_into_the_terms_that_it_was_joined_from(terms):
    assert dra_driver.terms_of(dra.selectors(" &&\n ".join(terms))) == terms


def test_extended_resources_that_dra_serves():
    mapped = dra.device_class("ours", f"{ATTRIBUTES}.type == 'gpu'", extendedResourceName="example.com/gpu")
    objects = DraObjects(classes=by_name(mapped, *dra.classes()))

    def claimed(resource, **status):
        pod = manifests.template(limits={resource: 2}) | {"status": status}
        return resolve_claims(pod["spec"]["containers"][0], pod, objects)

    for resource in ("example.com/gpu", "deviceclass.resource.kubernetes.io/gpu.nvidia.com"):
        assert held(claimed(resource)) == (2, None, 1)
    assert claimed("deviceclass.resource.kubernetes.io/rdma") is claimed("nvidia.com/gpu") is None
    mappings = [{"containerName": "app", "resourceName": "nvidia.com/gpu", "requestName": "r"}]
    served = claimed("nvidia.com/gpu", extendedResourceClaimStatus={"requestMappings": mappings})
    assert served.gpu.resource == "nvidia.com/gpu" and "extended resource" in served.claim.kept_because


def test_only_the_newest_generation_of_a_pool_counts():
    slices = [
        dra.resource_slice("dra-0", DEVICES, generation=2),
        dra.resource_slice("dra-0", [dra.whole(2), dra.whole(3)]),
        dra.resource_slice("dra-0", [{"name": "eth1"}], driver="dra.net", generation=9),
    ]
    claims = [
        dra.claim("made", request(), allocated=[("gpu", "gpu-1"), ("gpu", "gpu-0", {"adminAccess": True})])
    ]
    first, second, cut = gpus_by_node(published_gpus(slices), claims)["dra-0"]
    assert (first.free, first.in_use, second.free, second.in_use) == ({"whole": 1}, False, {"whole": 0}, True)
    assert cut.slices == cut.free == {"1g.5gb": 1, "3g.20gb": 1} and cut.usable_mib["1g.5gb"] == 4864
    assert {card.in_use for card in gpus_by_node(published_gpus(slices), None)["dra-0"]} == {None}


def test_dynamic_slices_that_overlap_an_allocated_one_are_not_free():
    def counters(places):
        return {f"memory-slice-{place}": {"value": "1"} for place in places}

    def drawing(device, places):
        return device | {
            "consumesCounters": [{"counterSet": "gpu-0-counter-set", "counters": counters(places)}]
        }

    devices = [drawing(dra.whole(0), range(8)), *(drawing(dra.mig(0, "1g.5gb", n), [n]) for n in range(7))]
    devices += [drawing(dra.mig(0, "3g.20gb", start), range(start, start + 4)) for start in (0, 4)]
    shared = [{"name": "gpu-0-counter-set", "counters": counters(range(8))}]
    published = published_gpus([dra.resource_slice("dra-0", devices, sharedCounters=shared)])
    claims = [dra.claim("made", request(), allocated=[("gpu", "gpu-0-mig-3g20gb-19-0")])]
    (card,) = gpus_by_node(published, claims)["dra-0"]
    assert card.offers == {"whole": 1, "1g.5gb": 7, "3g.20gb": 2}
    assert (card.free, card.slices) == ({"whole": 0, "1g.5gb": 3, "3g.20gb": 1}, {"3g.20gb": 1})
