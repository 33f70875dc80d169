"""Keeps advice above what the program was told that it has, and says which setting would free more.

Samples show what a program used. A heap that was allowed 8 GiB may still take it, and is killed if the
limit is less. A setting only ever stops a size from falling: it is never a reason to raise one.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from models.findings import FindingCode
from models.quantities import GIB, MIB, describe_bytes, format_bytes, format_cores
from models.runtimes.catalog import Setting
from models.runtimes.parsing import DetectedRuntime, SettingValue
from models.sizes import Resource
from models.sizing.context import SizingContext
from models.sizing.sums import Sum, round_bytes, round_cores
from models.wording import counted, resource_name

_LEAST_OVERHEAD_MIB = 128  # a small heap still needs its runtime
_USUAL_SHARE = 0.75  # of the limit: what is commonly given to a heap
_WORTH_SAYING = 0.9  # a new value that leaves more than this share of the size is not suggested
_RESOURCES: dict[str, Resource] = {"memory": "memory", "memory-share": "memory", "cpu": "cpu"}


class Floor(NamedTuple):
    amount: float  # bytes or cores
    cause: str
    remedy: str = ""
    working: Sum | None = None


def find_unreadable(context: SizingContext) -> None:
    """Keeps the resource of a setting whose value is in a Secret, a shell or a file, or makes no sense."""
    unreadable = {
        found.name: (resource, found.name in found.setting.carried_by)
        for detected in context.runtimes
        for found in detected.values
        if found.value is None and (resource := _RESOURCES.get(found.setting.sets))
    }
    for name, (resource, holds_flags) in unreadable.items():
        remedy = "Write its flags in the manifest." if holds_flags else "Give it a plain number."
        context.add_finding(
            FindingCode.RUNTIME_SETTING,
            f"It sets {name} to a value that cannot be read or makes no sense, so "
            f"{resource_name(resource)} does not shrink. {remedy}",
            resource,
        )
    for runtime, setting in _not_set(context):
        if "file" in setting.otherwise and (resource := _RESOURCES.get(setting.sets)):
            message = f"{runtime} reads {setting.name} from a file. Change it there, and the size with it."
            context.add_finding(FindingCode.RUNTIME_SETTING, message, resource)


def memory_floor(context: SizingContext, peak: float, least: float, wanted: float) -> int:
    """Returns the least memory that its settings allow, with a finding where that is what holds it up.

    `least` and `wanted` are what the cost and the performance model would ask for otherwise.
    """
    floors = [
        floor
        for detected in context.runtimes
        for floor in (*_amount_floors(detected, peak, wanted), *_share_floors(detected, peak, wanted))
    ]
    floor = max(floors, key=lambda floor: floor.amount, default=None)
    if floor is None or floor.amount <= least:
        return 0
    rounded, limit = round_bytes(floor.amount), context.workload.current.memory_limit_bytes
    context.add_step("memory", f"Its settings need {floor.working}, rounded up to {format_bytes(rounded)}.")
    if rounded > wanted and (limit is None or limit > wanted):
        effect = f"no limit under {describe_bytes(rounded)} is advised"
        if limit is not None and limit < rounded:
            effect = f"its limit, already under the {describe_bytes(rounded)} that this needs, is not lowered"
        message = f"{floor.cause}, so {effect}, though it peaked at {describe_bytes(peak)}. {floor.remedy}"
        context.add_finding(FindingCode.RUNTIME_SETTING, message.strip())
    return rounded


def cpu_floor(context: SizingContext, least: float, wanted: float) -> float:
    """Returns the highest count of threads, workers or CPUs that it was given, up to its present request.

    `least` and `wanted` are what the cost and the performance model would ask for otherwise.
    """
    now = context.workload.current.reserved_cores
    counts = [told for detected in context.runtimes for told in _told(detected, "cpu")]
    if not counts or now is None:
        return 0
    found, times = max(counts, key=lambda told: (told[0].value or 0) * told[1])
    floor, enough = min((found.value or 0) * times, now), math.ceil(wanted / times)
    if floor <= least:
        return 0
    cause = f"{found.name} is {found.value:g}{_for_each(times)}"
    context.add_step("cpu", f"{cause}, so the request does not go under {format_cores(floor)}.")
    if enough * times < floor:
        context.add_finding(
            FindingCode.RUNTIME_SETTING,
            f"{cause}, so the CPU request does not go under {format_cores(floor)}. Its use needs only "
            f"{format_cores(wanted)}: lower {found.name} to {enough} to free the rest.",
        )
    return floor


def counts_from_cpu_request(context: SizingContext, wanted: float) -> bool:
    """Tells whether a new CPU request would change how many processes it runs, and adds a finding."""
    current = context.workload.current
    sources = {"cpu"} | ({"cpu-without-limit"} if current.cpu_limit_cores is None else set())
    whole_card = current.gpu is not None and not (current.gpu.profile or current.gpu.share)
    for name, setting in _not_set(context):
        if sources.isdisjoint(setting.otherwise) or (whole_card and "gpu-name" in setting.otherwise):
            continue
        if current.reserved_cores not in (None, cores := round_cores(wanted, whole=True)):
            context.add_finding(
                FindingCode.RUNTIME_SETTING,
                f"{name} counts from the CPU request, since {setting.name} is not set, so the request is "
                f"kept. Its use needs {counted(cores, 'core')}: set {setting.name} to change it.",
                "cpu",
            )
        return True
    return False


def find_gpu_counted_by_name(context: SizingContext) -> None:
    """Keeps the card of a framework that would not take a slice for a GPU."""
    for name, setting in _not_set(context):
        if "gpu-name" in setting.otherwise:
            context.add_finding(
                FindingCode.RUNTIME_SETTING,
                f"{name} does not count a slice or a fraction as a GPU, and would start a process for each "
                f"CPU, so the card is kept. Set {setting.name} to 1 to get advice on it.",
                "gpu",
            )


def _not_set(context: SizingContext) -> Iterator[tuple[str, Setting]]:
    for detected in context.runtimes:
        for setting in detected.runtime.settings:
            if setting.otherwise and not detected.of(setting):
                yield detected.runtime.name, setting


def _highest(values: list[SettingValue]) -> SettingValue | None:
    """Returns the highest value, since which spelling wins depends on a start script that we cannot see."""
    return max((found for found in values if found.value), key=lambda found: found.value or 0, default=None)


def _told(detected: DetectedRuntime, sets: str) -> Iterator[tuple[SettingValue, float]]:
    """Yields each setting of that sort that has a value, with the number of processes that it applies to."""
    for setting in detected.runtime.settings:
        if setting.sets == sets and (found := _highest(detected.of(setting))):
            count = _highest([other for other in detected.values if other.setting.name == setting.per])
            yield found, (count.value if count else None) or 1


def _for_each(times: float) -> str:
    return f" for each of {times:g} processes" if times != 1 else ""


def _amount_floors(detected: DetectedRuntime, peak: float, wanted: float) -> Iterator[Floor]:
    told = list(_told(detected, "memory"))
    if not told:
        return
    amounts = {found.name: (found.value or 0) * times for found, times in told}
    beside = peak if any(found.setting.beside_process for found, _ in told) else 0

    def needed(amounts: dict[str, float]) -> Sum:
        overhead = max(sum(amounts.values()) / MIB * detected.runtime.overhead, _LEAST_OVERHEAD_MIB)
        terms = [(amount / MIB, f"for {name}") for name, amount in amounts.items()]
        return Sum("MiB", *terms, (overhead, "overhead"), (beside / MIB, "peak of the process"))

    largest, times = max(told, key=lambda pair: amounts[pair[0].name])
    enough, spelt = _as_it_is_written(largest, round_bytes(wanted / largest.setting.usable / times))
    need, after = needed(amounts), needed(amounts | {largest.name: enough * times})
    remedy = f"Lower {largest.name} to {spelt}, and {_about(after.total * MIB)} would do."
    cause = f"{largest.name} is {describe_bytes(largest.value or 0)}{_for_each(times)}"
    yield Floor(need.total * MIB, cause, remedy if after.total < need.total * _WORTH_SAYING else "", need)


def _as_it_is_written(found: SettingValue, size_bytes: int) -> tuple[int, str]:
    """Returns a new value and its text, which is a bare number where the setting takes one."""
    if found.setting.hexadecimal:
        return size_bytes, f"{size_bytes:#x} ({describe_bytes(size_bytes)})"
    if not found.bare:
        return size_bytes, f"{size_bytes // MIB} MiB"
    unit = {"GiB": GIB, "MiB": MIB}.get(found.setting.unit or "", 1)
    count = math.ceil(size_bytes / unit)
    return count * unit, f"{count} ({describe_bytes(count * unit)})"


def _share_floors(detected: DetectedRuntime, peak: float, wanted: float) -> Iterator[Floor]:
    """Yields the least limit at which a heap that is a share of it still holds all that was in use."""
    for setting in detected.runtime.settings:
        if setting.sets != "memory-share" or detected.is_overridden(setting):
            continue
        stated = min(filter(None, (found.value for found in detected.of(setting))), default=None)
        if share := stated or setting.default:
            cause = f"{setting.name} is {share:.0%} of the limit{'' if stated else ' by default'}"
            after = max(peak / _USUAL_SHARE, wanted)
            remedy = f"Raise it to {_USUAL_SHARE:.0%}, and {_about(after)} would do."
            rest = (peak / share - peak) / MIB, f"(so that the peak is {share:.0%})"
            need = Sum("MiB", (peak / MIB, "peak"), rest)
            yield Floor(peak / share, cause, remedy if after < peak / share * _WORTH_SAYING else "", need)


def _about(size_bytes: float) -> str:
    return f"about {describe_bytes(round_bytes(size_bytes))}"
