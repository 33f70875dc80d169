"""Made-up DRA objects in the shape that NVIDIA's driver publishes, and pods that claim their devices."""

from tests.scenarios import manifests
from tests.servers.nodes import CARDS

VERSION, DRIVER = "resource.k8s.io/v1", "gpu.nvidia.com"
ATTRIBUTES = f"device.attributes['{DRIVER}']"
A100 = CARDS["A100-40GB"]


def resource(kind, name, spec, namespace=None, **fields):
    return manifests.custom(kind, namespace, name, spec, api_version=VERSION, **fields)


def selectors(*expressions):
    return {"selectors": [{"cel": {"expression": text}} for text in expressions]} if expressions else {}


def device_class(name, *expressions, **spec):
    return resource("DeviceClass", name, selectors(*expressions) | spec)


def classes():
    """NVIDIA's, a network card's, and one that an admin made for A100s."""
    nvidia = f"device.driver == '{DRIVER}' && {ATTRIBUTES}.type == "
    return [
        device_class("gpu.nvidia.com", nvidia + "'gpu'"),
        device_class("mig.nvidia.com", nvidia + "'mig'"),
        device_class(
            "compute-domain-default-channel.nvidia.com", "device.driver == 'compute-domain.nvidia.com'"
        ),
        device_class("rdma", 'device.driver == "dra.net"'),
        device_class("a100", nvidia + f"'gpu' && {ATTRIBUTES}.productName.contains('A100')"),
    ]


def _device(name, mib, card, **attributes):
    attributes["productName"] = card.product.replace("-", " ")
    return {
        "name": name,
        "attributes": {key: {"string": value} for key, value in attributes.items()},
        "capacity": {"memory": {"value": f"{mib}Mi"}},
    }


def whole(index, card=A100):
    return _device(f"gpu-{index}", card.memory_mib, card, type="gpu", uuid=f"GPU-{index}")


def mig(index, profile, start=0):
    name = f"gpu-{index}-mig-{profile.replace('.', '')}-19-{start}"
    return _device(
        name, A100.slices[profile][0], A100, type="mig", profile=profile, parentUUID=f"GPU-{index}"
    )


def resource_slice(node, devices, driver=DRIVER, generation=1, **spec):
    pool = {"name": node, "generation": generation, "resourceSliceCount": 1}
    spec |= {"driver": driver, "nodeName": node, "pool": pool, "devices": devices}
    return resource("ResourceSlice", f"{node}-{driver}-{generation}", spec)


def asking(device_class="gpu.nvidia.com", *expressions, profile=None, **fields):
    """The fields of `exactly`, or with a `name` of one alternative."""
    if profile:
        device_class, expressions = "mig.nvidia.com", (*expressions, f"{ATTRIBUTES}.profile == '{profile}'")
    return {"deviceClassName": device_class, **selectors(*expressions), **fields}


def request(*arguments, name="gpu", **fields):
    return {"name": name, "exactly": asking(*arguments, **fields)}


def template(name, *requests, namespace=None, **devices):
    spec = {"spec": {"devices": {"requests": list(requests), **devices}}}
    return resource("ResourceClaimTemplate", name, spec, namespace)


def claim(name, *requests, namespace=None, allocated=(), pods=1, node="dra-0"):
    """`allocated` has a request's name and a device's for each result, and optionally further fields."""
    results = [
        {"request": asked, "driver": DRIVER, "pool": node, "device": device} | (more[0] if more else {})
        for asked, device, *more in allocated
    ]
    status = {"allocation": {"devices": {"results": results}}, "reservedFor": [{}] * pods}
    spec = {"devices": {"requests": list(requests)}}
    return resource("ResourceClaim", name, spec, namespace, status=status if results else None)


def claiming(requests=None, shared=(), **templates):
    """Keywords for a maker of `manifests`: one container that uses each claim, given as `name=template`."""
    entries = [{"name": name, "resourceClaimTemplateName": source} for name, source in templates.items()]
    entries += [{"name": name, "resourceClaimName": name} for name in shared]
    container = manifests.container(requests=requests)
    container["resources"]["claims"] = [{"name": entry["name"]} for entry in entries]
    return {"containers": [container], "pod_spec": {"resourceClaims": entries}}
