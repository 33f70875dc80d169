"""Writes one entry as cells of text, and its size as the `resources:` block to paste into a manifest."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from models.costs.totals import accepted_hours
from models.devices.nvidia import WHOLE_GPU
from models.devices.requests import annotation_changes, resource_changes
from models.findings import Finding, FindingCode
from models.quantities import MIB, describe_bytes
from models.report import Outcome, Prices, Recommendation
from models.sizes import MODEL_NAMES, Resource, Size
from recommender.formats import words, yaml_text
from recommender.formats.terminal import printable

KEPT = "kept"
IDLE = "idle: "
LABELS: dict[Resource, str] = {"gpu": "GPU", "cpu": "CPU", "memory": "memory"}
_FORMATTERS: dict[Resource, Callable[[Size], str]] = {
    "gpu": lambda size: words.gpu(size.gpu),
    "cpu": words.cpu_of,
    "memory": words.memory_of,
}
_URGENT = (
    FindingCode.GPU_IDLE,
    FindingCode.OOM_KILLED,
    FindingCode.CPU_STARVED,
    FindingCode.CRASH_LOOPING,
    FindingCode.TOO_LITTLE_DATA,
    FindingCode.WAITING,
    FindingCode.NO_SAVING_PER_RUN,
)
_SHORT_AVAILABILITY = {
    "now": "now",
    "repartition": "repartition",
    "blocked": "blocked",
    "unknown": "unchecked",
}


class ResourceRow(NamedTuple):
    label: str
    peak: str
    reading: str
    now: str
    cost: str
    performance: str

    @property
    def changes(self) -> bool:
        cells = {self.cost, self.performance} - {KEPT, words.NO_CHANGE}
        return any(not cell.startswith(IDLE) for cell in cells)


def resource_rows(entry: Recommendation) -> list[ResourceRow]:
    seen, reading = entry.observed, entry.observed.reading
    gpu_peaks = (
        "" if seen.gpu_peak_share is None else words.percent(seen.gpu_peak_share),
        "" if seen.gpu_memory_peak_mib is None else describe_bytes(seen.gpu_memory_peak_mib * MIB),
    )
    measured: dict[Resource, tuple[str, str]] = {
        "gpu": (", ".join(filter(None, gpu_peaks)), ""),
        "cpu": (used_cores(seen.cpu_peak_cores), used_cores(reading.cpu_cores) if reading else ""),
        "memory": (used_bytes(seen.memory_peak_bytes), used_bytes(reading.memory_bytes) if reading else ""),
    }
    rows = []
    for resource, (peak, latest) in measured.items():
        if resource == "gpu" and not (entry.current.gpu or entry.cost.gpu or entry.performance.gpu):
            continue
        now = _FORMATTERS[resource](entry.current)
        advice = (_advised(entry, entry.size(model), resource) for model in MODEL_NAMES)
        rows.append(ResourceRow(LABELS[resource], peak or "-", latest, now, *advice))
    return rows


def _advised(entry: Recommendation, size: Size, resource: Resource) -> str:
    """Gives the new value, or `kept` if a finding withholds advice, or `no change` if the size is right."""
    text = _FORMATTERS[resource](size)
    if text != _FORMATTERS[resource](entry.current):
        return text
    if resource == "gpu" and entry.has(FindingCode.GPU_IDLE):
        return IDLE + words.idle_remedy(entry)
    return KEPT if any(resource in finding.keeps for finding in entry.findings) else words.NO_CHANGE


def changed_gpu(entry: Recommendation) -> bool:
    """Tells whether its GPU's figures are shares of more than one size of device."""
    return any(change.before.gpu != change.after.gpu for change in entry.changes)


def used_cores(cores: float | None) -> str:
    if cores is None:
        return ""
    return f"{cores * 1000:.0f}m" if cores < 0.9995 else f"{round(cores, 2 if cores < 10 else 1):g}"


def used_bytes(size_bytes: float | None) -> str:
    return "" if size_bytes is None else describe_bytes(size_bytes)


def facts(entry: Recommendation) -> str:
    """Describes an entry in brief: `3 pods, A100-40GB, high confidence`."""
    seen = entry.observed
    pods = entry.placement.replicas or seen.pods
    repeats = entry.pool is not None or entry.kind == "CronJob"
    runs = words.counted(seen.runs, "run") if seen.runs and seen.runs > 1 and repeats else ""
    parts = (
        "init" if entry.init else "",
        runs or (words.counted(pods, "pod") if pods > 1 else ""),
        entry.gpu_model if entry.current.gpu else "",
        f"{entry.confidence} confidence",
    )
    return ", ".join(filter(None, parts))


def saving_lines(entry: Recommendation, prices: Prices | None) -> list[str]:
    """Lists GPU-hours, money, availability and slowdown, as `cost / performance` where the models differ."""
    if entry.spend.gpu_hours_idle:
        money = [words.money(entry.spend.money_idle, prices)] if entry.spend.money_idle else []
        how = "if stopped" if entry.should_stop else "idle"
        return [f"{words.hours(entry.spend.gpu_hours_idle)} GPU-h {how}", *money]
    outcomes = [entry.outcome(model) for model in MODEL_NAMES]
    lines = []
    if any(outcome.gpu_hours_saved for outcome in outcomes):
        lines.append(_pair([words.hours(outcome.gpu_hours_saved) for outcome in outcomes]) + " GPU-h")
    elif hours := accepted_hours(entry):
        lines.append(f"{words.hours(hours)} GPU-h with --accept")
    if prices and any(abs(outcome.money_saved or 0) >= 0.005 for outcome in outcomes):
        amounts = [words.money(outcome.money_saved, prices) for outcome in outcomes]
        lines.append(
            _pair([amount.removesuffix(f" {prices.currency}") for amount in amounts]) + f" {prices.currency}"
        )
    slowdowns = [outcome.slowdown.expected if outcome.slowdown else 1 for outcome in outcomes]
    slower = [_pair([f"{factor:.2f}x" for factor in slowdowns]) + " time"] if max(slowdowns) >= 1.005 else []
    return lines + _availability(entry, outcomes) + slower


def slower_requests(entry: Recommendation) -> str:
    """Says how much longer a service's requests take on the GPUs that the two models advise, if at all."""
    return words.slower_requests(*(entry.outcome(model).request_slowdown for model in MODEL_NAMES))


def _availability(entry: Recommendation, outcomes: list[Outcome]) -> list[str]:
    """Says whether the new size can run, but only if the GPU changes or something is in the way."""
    states = [
        outcome.availability
        for model, outcome in zip(MODEL_NAMES, outcomes, strict=True)
        if entry.size(model).gpu != entry.current.gpu or outcome.availability in ("blocked", "repartition")
    ]
    if len(set(states)) == 1:
        return [words.AVAILABILITY[states[0]]]
    return [" / ".join(_SHORT_AVAILABILITY[state] for state in states)] if states else []


def _pair(texts: list[str]) -> str:
    return " / ".join(dict.fromkeys(texts))


def needs_reading(entry: Recommendation, finding: Finding) -> bool:
    """Tells whether a short report spells the finding out: it explains missing advice or calls for action."""
    if finding.code == FindingCode.NOT_SCHEDULABLE:
        return any(outcome.availability == "blocked" for outcome in entry.outcomes.values())
    return bool(finding.keeps) or finding.code in _URGENT


def resources_block(entry: Recommendation) -> list[str]:
    """Writes the performance model's size, with a comment for what must be set outside the block."""
    size = entry.performance
    if entry.has(FindingCode.CARD_TOO_SMALL) or not (resources := resource_changes({}, size)):
        return []
    notes = (f"# {printable(note)}" for note in _outside_the_block(entry, size))
    slower = [f"# On this GPU, {risk}."] if (risk := words.main_risk(entry, "performance")) else []
    return [*slower, *notes, *yaml_text.block({"resources": resources})]


def titled_blocks(entries: Iterable[Recommendation]) -> list[str]:
    """Writes a block for each entry, after a blank line and a comment that names it."""
    lines = []
    for entry in entries:
        if block := resources_block(entry):
            title = f"# {words.workload(entry)}: performance model, {entry.confidence} confidence"
            lines += ["", printable(title), *block]
    return lines


def _outside_the_block(entry: Recommendation, size: Size) -> list[str]:
    if size.gpu is None:
        return []
    if size.gpu.is_claim:
        return ["Keep its `claims`. `recommend patch` writes the ResourceClaimTemplate for a new GPU size."]
    if size.gpu.resource == WHOLE_GPU and size.gpu.profile:
        return [f"The pod also needs a node selector for {size.gpu.profile}, which `recommend patch` writes."]
    pod = {"spec": {"containers": [{"name": entry.container}]}}
    annotations = annotation_changes(entry.container, pod, size)
    return [f'The pod also needs the annotation {key}: "{value}".' for key, value in annotations.items()]
