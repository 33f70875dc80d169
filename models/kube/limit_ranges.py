"""A namespace's LimitRanges, applied as the API server's LimitRanger does."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from models.kube.obstacles import Obstacle, blocked_by
from models.kube.pod_resources import Amounts, Resources, kind_of, read_amounts, spell
from models.quantities import parse_cores
from models.values import Json, dig


@dataclass(frozen=True)
class _Rule:
    name: str
    type: str
    least: Amounts
    most: Amounts
    ratios: dict[str, float]


class LimitRanges:
    def __init__(self, objects: Iterable[Json]) -> None:
        self._rules: list[_Rule] = []
        self._defaults = Resources({}, {})
        for limit_range in objects:
            for item in dig(limit_range, "spec", "limits") or ():
                self._add(dig(limit_range, "metadata", "name"), item)

    def _add(self, name: str, item: Json) -> None:
        stated = item.get("maxLimitRequestRatio") or {}
        ratios = {key: parse_cores(stated[key]) for key in _sized(stated)}
        least, most = _sized(item.get("min")), _sized(item.get("max"))
        self._rules.append(_Rule(name, item.get("type", ""), least, most, ratios))
        if item.get("type") == "Container":
            requests, limits = _sized(item.get("defaultRequest")), _sized(item.get("default"))
            self._defaults = Resources(requests | self._defaults.requests, limits | self._defaults.limits)

    def with_defaults(self, container: Resources) -> Resources:
        if not self._rules:
            return container
        return Resources(
            self._defaults.requests | container.requests, self._defaults.limits | container.limits
        )

    def check_container(self, name: str, container: Resources) -> Iterator[Obstacle]:
        """Yields the rules that a container breaks. It must have been given its defaults already."""
        for key, default in self._defaults.limits.items():
            if (request := container.requests.get(key, 0)) > container.limits[key] == default:
                text = (
                    f"the LimitRange's default {key} limit of {spell(key, default)} is below the request of "
                    f"{spell(key, request)}; set a limit too"
                )
                yield blocked_by("LimitRange", key, text, name)
        yield from self._check("Container", container, name)

    def check_pod(self, totals: Resources) -> Iterator[Obstacle]:
        return self._check("Pod", totals, None)

    def _check(self, type_: str, resources: Resources, container: str | None) -> Iterator[Obstacle]:
        for rule in self._rules:
            for key, breach in _breaches(rule, resources) if rule.type == type_ else ():
                text = f"LimitRange {rule.name} allows a {type_.lower()} {breach}"
                yield blocked_by("LimitRange", key, text, container)


def _breaches(rule: _Rule, resources: Resources) -> Iterator[tuple[str, str]]:
    requests, limits = resources
    for key, least in rule.least.items():
        lowest = min(requests[key], limits.get(key, requests[key])) if key in requests else None
        if lowest is None or lowest < least:
            asked = "none is requested" if lowest is None else f"the advice is {spell(key, lowest)}"
            yield key, f"no less {key} than {spell(key, least)}, and {asked}"
    for key, most in rule.most.items():
        highest = max(limits[key], requests.get(key, 0)) if key in limits else None
        if highest is None or highest > most:
            asked = "no limit is set" if highest is None else f"the advice is {spell(key, highest)}"
            yield key, f"at most {spell(key, most)} of {key}, and {asked}"
    for key, ratio in rule.ratios.items():
        request, limit = requests.get(key), limits.get(key)
        if not request or not limit or limit / request > ratio + 1e-9:
            asked = f"the advice is {limit / request:.3g} times" if request and limit else "one is not set"
            yield key, f"a {key} limit of at most {ratio:g} times its request, and {asked}"


def _sized(quantities: Json | None) -> Amounts:
    """Reads the amounts of CPU, memory and GPUs. Advice leaves the other resources as they are."""
    return {name: amount for name, amount in read_amounts(quantities).items() if kind_of(name)}
