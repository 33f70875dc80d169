"""Keeps a size that regressed out of the advice, and advises the earlier one while it is in force."""

from models.devices.catalog import GpuModel
from models.findings import Finding, FindingCode
from models.followup.amounts import differing, gives_less, spelt
from models.followup.commands import restore_note
from models.report import Outcome, Recommendation, Step, TermSizes
from models.size_changes import SizeChange
from models.sizes import RESOURCES, ModelName, Resource, Size

_CLEAR_OF = 1.25  # less than this above a size that failed is the same size
_SMALLER_GPUS = ("fraction", "time-slicing", "lower-reservation", "fewer-gpus")


def without_regressed_sizes(entry: Recommendation, card: GpuModel | None) -> Recommendation:
    for change in entry.changes:
        if change.verdict == "regressed":
            entry = _without(entry, change, card)
    return entry


def _without(entry: Recommendation, change: SizeChange, card: GpuModel | None) -> Recommendation:
    def safe(pair: Recommendation | TermSizes) -> TermSizes:
        cost, performance = pair.cost, pair.performance
        if not entry.has(FindingCode.IGNORED):
            cost, performance = (
                _safe_size(size, entry.current, change, card) for size in (cost, performance)
            )
        if cost.gpu != pair.cost.gpu and gives_less(performance, cost, "gpu", card):  # it is never below cost
            performance = performance.with_part("gpu", cost)
        return TermSizes(cost=cost, performance=performance)

    limited = safe(entry)
    sizes: dict[ModelName, Size] = {"cost": limited.cost, "performance": limited.performance}
    finding = _finding(change)
    steps = (
        Step(
            resource=name, model=model, text=f"It is {spelt(size, name)} instead, because of {finding.code}."
        )
        for model, size in sizes.items()
        for name in differing(entry.size(model), size)
    )
    keeps_gpu = "gpu" in change.blamed or not change.restored
    return entry.model_copy(
        update={
            "cost": sizes["cost"],
            "performance": sizes["performance"],
            "terms": {term: safe(pair) for term, pair in entry.terms.items()},
            "outcomes": {
                model: outcome if sizes[model].gpu == entry.size(model).gpu else Outcome()
                for model, outcome in entry.outcomes.items()
            },
            "alternatives": tuple(
                option for option in entry.alternatives if not (keeps_gpu and option.type in _SMALLER_GPUS)
            ),
            "findings": (finding, *entry.findings),
            "steps": (*entry.steps, *steps),
        }
    )


def _safe_size(advised: Size, current: Size, change: SizeChange, card: GpuModel | None) -> Size:
    """Limits the advice: nothing shrinks until the size is restored, and then never to near what failed."""
    for resource in RESOURCES:
        blamed = resource in change.blamed
        if blamed and not change.restored and _can_be_set(change.before, resource):
            if not gives_less(change.before, advised, resource, card) or gives_less(
                advised, change.before, resource, card
            ):
                advised = advised.with_part(resource, change.before)
        elif gives_less(advised, current, resource, card) and (
            not change.restored or (blamed and _is_near(advised, change.after, resource, card))
        ):
            advised = advised.with_part(resource, current)
    return advised


def _is_near(advised: Size, failed: Size, resource: Resource, card: GpuModel | None) -> bool:
    if resource == "gpu":  # the next slice up may add only compute, or only memory
        return not gives_less(failed, advised, resource, card) or gives_less(advised, failed, resource, card)
    return gives_less(advised, failed, resource, card, _CLEAR_OF)


def _can_be_set(size: Size, resource: Resource) -> bool:
    """Tells whether a size can restore the resource. It cannot name the devices of a DRA claim."""
    return not (resource == "gpu" and size.gpu and size.gpu.is_claim)


def _finding(change: SizeChange) -> Finding:
    earlier, failed = (
        ", ".join(spelt(size, name) for name in change.blamed) for size in (change.before, change.after)
    )
    seen = f"On {change.at:%Y-%m-%d} it went from {earlier} to {failed}. {change.reason}"
    if change.restored:
        message = f"{seen} That has been restored, and is not advised again."
        return Finding(code=FindingCode.REGRESSED_BEFORE, message=message, keeps=change.blamed)
    command = change.restore_command and f"To restore it, run `{change.restore_command}`."
    message = " ".join(filter(None, (seen, command, restore_note(change))))
    return Finding(code=FindingCode.REGRESSED, message=message, keeps=RESOURCES)
