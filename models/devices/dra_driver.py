"""How NVIDIA's DRA driver names its classes and devices, and the CEL selectors that choose among them.

CEL is never evaluated. An expression is split at its outer `&&`, and only what each term is about is read.
"""

import re
from collections.abc import Iterable, Iterator

from models.values import Json, dig

DRIVER = "gpu.nvidia.com"
CARD_CLASS, MIG_CLASS = "gpu.nvidia.com", "mig.nvidia.com"

_ATTRIBUTES = f"device.attributes['{DRIVER}']"
_CLASS_TYPES = {CARD_CLASS: "gpu", MIG_CLASS: "mig", "vfio.gpu.nvidia.com": "vfio"}
_NVLINK_CLASS = re.compile(r"compute-domain[\w-]*\.nvidia\.com")
_OF_THE_SIZE = {"driver", "type", "profile", "capacity"}
# A slice has these attributes too, with the values of its card.
_OF_THE_CARD = {
    *("productName", "brand", "architecture"),
    *("cudaComputeCapability", "driverVersion", "cudaDriverVersion"),
}

_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|&&|\|\||//|[()\[\]{}?]""")
_FIELD = (
    r"""device\s*\.(?:(driver|capacity)|attributes\[['"]gpu\.nvidia\.com['"]\]\s*"""
    r"""(?:\.(\w+)|\[['"](\w+)['"]\]))"""
)
_EQUALS = re.compile(_FIELD + r"""\s*==\s*['"]([^'"]*)['"]""")
_ANY_FIELD = re.compile(_FIELD + r"|\bdevice\b")


def terms_of(holder: Json | None) -> list[str]:
    """Returns the conditions, all required, that a request or a DeviceClass's spec sets on a device."""
    expressions = (dig(selector, "cel", "expression") for selector in dig(holder, "selectors") or ())
    return [term for expression in expressions if expression for term in _split(str(expression))]


def _split(expression: str) -> Iterator[str]:
    depth, cuts = 0, [-2]
    for token in _TOKEN.finditer(expression):
        depth += (token[0] in ("(", "[", "{")) - (token[0] in (")", "]", "}"))
        if token[0] == "//" or (depth == 0 and token[0] in ("||", "?")):
            cuts = [-2]
            break
        if depth == 0 and token[0] == "&&":
            cuts.append(token.start())
    for start, end in zip(cuts, [*cuts[1:], len(expression)], strict=True):
        yield expression[start + 2 : end].strip()


def usual_terms(device_class: str) -> list[str] | None:
    """Returns the terms of a class that NVIDIA's chart installs, for an account that may not read classes."""
    if device_class in _CLASS_TYPES:
        return [f"device.driver == '{DRIVER}'", f"{_ATTRIBUTES}.type == '{_CLASS_TYPES[device_class]}'"]
    return ["device.driver == 'compute-domain.nvidia.com'"] if _NVLINK_CLASS.fullmatch(device_class) else None


def stated_values(terms: Iterable[str]) -> dict[str, str]:
    """Returns the driver and attributes that the terms fix, such as `{"profile": "1g.5gb"}`."""
    matches = filter(None, (_EQUALS.fullmatch(term.strip("() \n")) for term in terms))
    values = {match[1] or match[2] or match[3]: match[4] for match in matches}
    return {"driver": DRIVER} | values if values.keys() - {"driver"} else values


def card_terms(terms: Iterable[str]) -> list[str] | None:
    """Returns the terms that choose a model of card, or None if any is about more than model and size."""
    kept = []
    for term in terms:
        fields = {"".join(groups) for groups in _ANY_FIELD.findall(term)}
        if fields <= _OF_THE_CARD:
            kept.append(term)
        elif not fields <= _OF_THE_SIZE:
            return None
    return list(dict.fromkeys(kept))


def class_for(profile: str | None) -> str:
    return MIG_CLASS if profile else CARD_CLASS


def slice_term(profile: str) -> str:
    return f"{_ATTRIBUTES}.profile == '{profile}'"


def least_memory_term(gib: int) -> str:
    return f"device.capacity['{DRIVER}'].memory.compareTo(quantity('{gib}Gi')) >= 0"


def attribute(device: Json | None, name: str) -> str | None:
    """Reads a text attribute of a device in a ResourceSlice, with or without the driver's prefix."""
    attributes = dig(device, "attributes") or {}
    value: str | None = dig(attributes.get(name) or attributes.get(f"{DRIVER}/{name}"), "string")
    return value


def values_of_device(name: str, device: Json | None) -> dict[str, str]:
    """Returns a device's `type` and `profile`, from its ResourceSlice or else from its name."""
    values = {}
    if re.fullmatch(r"gpu-\d+", name):
        values["type"] = "gpu"
    elif named := re.match(r"gpu-\d+-mig-(?:(\d+g)-?(\d+gb))?", name):
        values = {"type": "mig"} | ({"profile": f"{named[1]}.{named[2]}"} if named[1] else {})
    return values | {key: value for key in ("type", "profile") if (value := attribute(device, key))}


def card_key(device: Json) -> str:
    """Returns a key that is the same for a card and for each of its slices."""
    return attribute(device, "parentUUID") or attribute(device, "uuid") or device["name"].split("-mig-")[0]
