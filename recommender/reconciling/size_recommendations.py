"""What a SizeRecommendation says, and when a stored one still says it well enough.

The chart's CRD describes each field.
"""

import hashlib
import json
import math
import re
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from models.costs.totals import add_known
from models.devices.catalog import Catalog, cards_held
from models.findings import FindingCode
from models.kube.objects import FIELD_MANAGER, labels_of, time_at, timestamp
from models.kube.owners import spec_digest
from models.outcomes import Outcome, Phase
from models.planning.accepted import AcceptedChanges
from models.quantities import parse_quantity
from models.report import Alternative, Recommendation, Report
from models.reporting.for_tenants import node_names, outcome_for_tenant, without_nodes
from models.reporting.priorities import has_ended, risk_of
from models.sizes import ModelName, Size
from models.values import Json
from recommender.formats import words
from recommender.formats.html_figures import advice_label
from recommender.notifying.notices import idle_on_hub

API_VERSION, KIND = "gpu-rightsizer.io/v1alpha1", "SizeRecommendation"

_MANAGED_BY = "app.kubernetes.io/managed-by"
_DIGEST = "gpu-rightsizer/spec-digest"  # a label, since another could leave no room for an annotation
_LONGEST_NAME = 253
_VALID_NAME = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")
_MOST_LEFT = 20  # a pool may have thousands of runs

# These change from pass to pass although the workload does not, so they cause a write only once a day.
_WORDING = ("asOf", "summary", "message", "patch")
_DRIFTING, _DRIFT = ("advised", "saving"), 0.1
_REFRESH_AFTER = timedelta(days=1)

Entries = Sequence[Recommendation]


def size_recommendations(
    report: Report,
    model: ModelName,
    outcomes: Sequence[Outcome],
    catalog: Catalog,
    now: datetime,
    accept: Collection[str] = (),
) -> Iterator[Json]:
    """Yields one object for each workload that still exists, and for each pool of runs.

    The alternatives of the types in `accept` are a part of the advice, as they are of the policy's plan.
    """
    report = AcceptedChanges(report, accept).with_sizes(report)
    nodes = node_names(report, outcomes)
    left: dict[tuple[str | None, str, str], list[Outcome]] = defaultdict(list)
    for outcome in filter(_says_why_not, outcomes):
        left[outcome.namespace, outcome.kind, outcome.name].append(outcome)
    for name, entries in _workloads(report, model):
        main = entries[0]
        objects = dict.fromkeys((main.name, *(main.pool.members if main.pool else ())))
        own = [each for member in objects for each in left.get((main.namespace, main.kind, member), ())]
        saving = _saving(entries, report, model, catalog, accept)
        spec = {
            "workload": _stated(kind=main.kind, name=main.name, pool=True if main.pool else None),
            "asOf": timestamp(now),
            "model": model,
            "advice": advice_label(main, report, model).label,
            "summary": _summary(main, model, saving),
            "saving": saving,
            "stops": _stops(entries),
            "containers": [_container(entry, model, nodes) for entry in entries],
            "left": [
                _left(each, main, nodes) for each in sorted(own, key=lambda each: each.key)[:_MOST_LEFT]
            ],
        }
        yield _document(name, main, _stated(**spec))


def is_ours(document: Json) -> bool:
    return labels_of(document).get(_MANAGED_BY) == FIELD_MANAGER


def is_current(stored: Json, wanted: Json, now: datetime) -> bool:
    """Tells whether the stored object is as we wrote it, and has since only drifted from what is wanted."""
    owners = (each["metadata"].get("ownerReferences") for each in (stored, wanted))
    untouched = is_ours(stored) and labels_of(stored).get(_DIGEST) == spec_digest(stored)
    if not untouched or next(owners) != next(owners) or not _is_near(stored.get("spec"), wanted["spec"]):
        return False
    with suppress(ValueError, TypeError):  # the server takes forms of a time that Python does not
        written = time_at(stored, "spec", "asOf")
        if written and abs(now - written) < _REFRESH_AFTER:
            return True
    return bool(stored["spec"] | {"asOf": None} == wanted["spec"] | {"asOf": None})


def _is_near(stored: Any, wanted: Any, drifts: bool = False) -> bool:
    if isinstance(stored, dict) and isinstance(wanted, dict):
        facts = (key for key in wanted if key not in _WORDING)
        return stored.keys() == wanted.keys() and all(
            _is_near(stored[key], wanted[key], drifts or key in _DRIFTING) for key in facts
        )
    if isinstance(stored, list) and isinstance(wanted, list):
        return len(stored) == len(wanted) and all(map(_is_near, stored, wanted))
    if drifts and stored != wanted:
        with suppress(ValueError):
            if isinstance(wanted, str):
                return math.isclose(parse_quantity(stored), parse_quantity(wanted), rel_tol=_DRIFT)
            return math.isclose(stored, wanted, rel_tol=_DRIFT, abs_tol=0.015)  # one step of rounding
    return bool(stored == wanted)


def _workloads(report: Report, model: ModelName) -> Iterator[tuple[str, Entries]]:
    """Yields each object's name with its containers, of which the first is the one that matters most."""

    def rank(entry: Recommendation) -> tuple[object, ...]:
        main = not entry.init, entry.current.gpu is not None, bool(risk_of(entry))
        changes = entry.size(model).gpu != entry.current.gpu, entry.size(model) != entry.current
        return *(not each for each in (*main, *changes)), entry.role or "", entry.container

    groups: dict[tuple[str, str], list[Recommendation]] = defaultdict(list)
    for entry in report.recommendations:
        groups[entry.namespace, _name(entry)].append(entry)
    for (_, name), entries in sorted(groups.items()):
        main, *rest = sorted(entries, key=rank)
        deleted = main.target is None and main.pool is None and main.placement.replicas == 0
        if not (deleted or main.was_given_up or has_ended(main, report)):
            yield name, [main, *rest]


def _name(entry: Recommendation) -> str:
    """Gives `kind-name` or, where that will not do, `kind.name-digest`, which no plain name can equal."""
    kind = entry.kind.lower()
    plain = f"{kind}-{entry.name}"
    if (
        kind.isalnum()
        and not entry.api_group
        and len(plain) <= _LONGEST_NAME
        and _VALID_NAME.fullmatch(plain)
    ):
        return plain
    digest = hashlib.sha256(json.dumps([entry.api_group, entry.kind, entry.name]).encode()).hexdigest()[:12]
    stem = re.findall("[a-z0-9]+", entry.name.lower()[:150])
    return f"{re.sub('[^a-z0-9]', '', kind)[:63] or 'workload'}.{'-'.join([*stem, digest])}"


def _document(name: str, entry: Recommendation, spec: Json) -> Json:
    """Gives the object an owner, so that it goes with its workload. It does not hold that deletion up."""
    metadata: Json = {
        "name": name,
        "namespace": entry.namespace,
        "labels": {_MANAGED_BY: FIELD_MANAGER, _DIGEST: spec_digest({"spec": spec})},
    }
    if (target := entry.target) and target.uid:
        owner = {"apiVersion": target.api_version, "kind": entry.kind, "name": entry.name, "uid": target.uid}
        metadata["ownerReferences"] = [owner]
    return {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": spec}


def _stated(**fields: Any) -> Json:
    return {key: value for key, value in fields.items() if value not in (None, "", [], {})}


def _container(entry: Recommendation, model: ModelName, nodes: Container[str]) -> Json:
    def remarks(said: Iterable[tuple[str, str]]) -> list[Json]:
        return [_stated(code=str(code), message=without_nodes(text, nodes)) for code, text in said]

    return _stated(
        name=entry.container,
        role=entry.role,
        current=_size(entry.current),
        advised=_size(entry.size(model)),
        confidence=entry.confidence,
        findings=remarks(_findings(entry)),
        alternatives=remarks(
            (each.type, each.message) for each in entry.alternatives if not entry.is_hub_server
        ),
    )


def _findings(entry: Recommendation) -> Iterator[tuple[str, str]]:
    """Yields each code with its message. A hub's user gets none from the report, which names commands."""
    for each in entry.findings:
        if entry.is_hub_server:
            yield each.code, idle_on_hub(entry) if each.code == FindingCode.GPU_IDLE else ""
        else:
            yield each.code, each.message


def _size(size: Size) -> Json:
    fields = _stated(
        gpu=size.gpu and words.gpu(size.gpu),
        gpuResource=size.gpu and size.gpu.resource,
        cpuRequest=words.cores(size.cpu_request_cores),
        cpuLimit=words.cores(size.cpu_limit_cores),
        memoryRequest=words.memory(size.memory_request_bytes),
        memoryLimit=words.memory(size.memory_limit_bytes),
    )
    return {key: text for key, text in fields.items() if text != words.UNSET}


def _summary(entry: Recommendation, model: ModelName, saving: Json) -> Json:
    def brief(size: Size) -> str:
        cores, memory = size.reserved_cores, size.reserved_bytes
        parts = size.gpu and words.gpu(size.gpu), cores and f"{words.cores(cores)} CPU"
        return ", ".join(map(str, filter(None, (*parts, memory and words.memory(memory))))) or words.UNSET

    gpus, money = saving.get("gpus"), saving.get("moneyPerHour")
    saved = [
        *([words.gpus(gpus)] if gpus else ()),
        *([f"{money:.2f} {saving['currency']}/h"] if money else ()),
    ]
    unknown = "gpus" not in saving if entry.current.gpu else not saving
    return {
        "current": brief(entry.current),
        "advised": brief(entry.size(model)),
        "saving": ", ".join(saved) or (words.UNKNOWN if unknown else "none"),
        "confidence": entry.confidence,
    }


def _saving(
    entries: Entries, report: Report, model: ModelName, catalog: Catalog, accept: Collection[str]
) -> Json:
    """Gives the saving as a rate, since a sum over the window grows with every pass."""
    taken = [_taken(entry, model, accept) for entry in entries]
    rates = (_rates(entry, option, model, catalog) for entry, option in zip(entries, taken, strict=True))
    gpus, money = map(add_known, zip(*rates, strict=True))
    priced = money is not None and not any(taken) and report.prices  # the report prices no alternative
    return _stated(
        gpus=_hundredths(gpus),
        moneyPerHour=_hundredths(money) if priced else None,
        currency=priced.currency if priced else None,
    )


def _taken(entry: Recommendation, model: ModelName, accept: Collection[str]) -> Alternative | None:
    """Finds the accepted alternative from which the entry's new GPU comes, if there is one."""
    gpu = entry.size(model).gpu
    offering = (
        each for each in entry.alternatives if each.accepted_as in accept and gpu in (each.gpu, each.cost_gpu)
    )
    return next(offering, None) if gpu and gpu != entry.current.gpu else None


def _rates(
    entry: Recommendation, taken: Alternative | None, model: ModelName, catalog: Catalog
) -> tuple[float | None, float | None]:
    """Returns the cards and the hourly price that the advice frees, over all the pods that are wanted."""
    pods, spend = entry.placement.replicas or entry.placement.pods_per_job or 1, entry.spend
    saved, hours = entry.outcome(model), entry.observed.running_hours
    amounts = saved.gpu_hours_saved, saved.money_saved
    if taken:
        amounts = taken.gpu_hours_saved, None
    elif entry.has(FindingCode.GPU_IDLE):  # what waits for work is to sleep or share, which frees only a part
        cards = entry.current.gpu and cards_held(entry.current.gpu, catalog.find(entry.gpu_model))
        hours = (spend.gpu_hours_idle or 0) / cards if cards and not entry.waits_for_work else 0
        amounts = spend.gpu_hours_idle, spend.money_idle
    gpus, money = (None if amount is None or not hours else amount / hours * pods for amount in amounts)
    return gpus, money


def _hundredths(amount: float | None) -> float | None:
    """Rounds, and writes a whole number as the API server will give it back."""
    if amount is None:
        return None
    return round(amount) if round(amount, 2) == round(amount) else round(amount, 2)


def _stops(entries: Entries) -> list[Json]:
    stops = {(each.stop_at, each.name) for entry in entries for each in entry.idle_objects if each.stop_at}
    return [{"name": name, "at": timestamp(at.astimezone(UTC))} for at, name in sorted(stops)]


def _says_why_not(outcome: Outcome) -> bool:
    held_back = outcome.phase in (Phase.REFUSED, Phase.FAILED, Phase.REVERTED)
    return held_back and outcome.action != "publish"


def _left(outcome: Outcome, entry: Recommendation, nodes: Container[str]) -> Json:
    """Gives the reason. Its words are about commands and annotations, so a hub's user gets only the code."""
    told = outcome_for_tenant(outcome, nodes)
    return _stated(
        action=told.action,
        name=told.name,
        code=told.code and told.code.value,
        message=None if entry.is_hub_server else f"{told.message} {told.fix}".strip(),
        patch=json.dumps(told.patch) if told.patch else None,
    )
