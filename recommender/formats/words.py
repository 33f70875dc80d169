"""Short text for sizes, hours and money. Every format and the dashboard use it, so that they agree."""

from collections.abc import Callable

from models.kube.owners import OfContainer
from models.quantities import MIB, describe_bytes, format_bytes, format_cores
from models.report import Period, Prices, Recommendation, Slowdown
from models.sizes import Gpu, ModelName, Size
from models.wording import counted as counted
from models.wording import length, moment
from models.wording import slower_requests as slower_requests

UNKNOWN = "unknown"
UNSET = "unset"
NO_CHANGE = "no change"
AVAILABILITY = {
    "now": "available now",
    "repartition": "needs repartitioning",
    "blocked": "blocked",
    "unknown": "not checked",
}


def workload(entry: OfContainer) -> str:
    """Names an entry within its namespace: `PyTorchJob/torch-dist Worker pytorch`."""
    return " ".join(part for part in (f"{entry.kind}/{entry.name}", entry.role, entry.container) if part)


def full_name(entry: OfContainer) -> str:
    return f"{entry.namespace} {workload(entry)}"


def gpu(held: Gpu | None) -> str:
    """Writes `1 GPU`, `4 GPUs`, `1g.5gb`, `2 x 1g.5gb`, `0.25 GPU`, `1/4 GPU shared` or `none`."""
    if held is None:
        return "none"
    share, device = held.share, held.profile or "GPU"
    if share is None and held.profile is None:
        return counted(held.count, "GPU")
    if share is None:
        one = device
    elif share.by == "dra":
        one = f"{device} claim"
    elif share.by in ("time-slicing", "mps"):
        one = f"1/{round(1 / share.fraction)} {device} shared" if share.fraction else f"{device} shared"
    else:
        amounts = [
            f"{share.fraction:.3g} {device}" if share.fraction else "",
            f"{memory(share.memory_mib * MIB)} of {device}" if share.memory_mib else "",
            f"{share.compute_percent}% cores" if share.compute_percent else "",
        ]
        one = ", ".join(filter(None, amounts)) or f"{device} shared"
    return one if held.count == 1 else f"{held.count} x {one}"


def cores(amount: float | None) -> str:
    """Writes cores as a manifest would: `2`, `1500m`."""
    return UNSET if amount is None else format_cores(amount)


def memory(size_bytes: float | None) -> str:
    """Writes a whole number of Mi exactly, as a manifest would, and rounds any other. All advice is whole."""
    if size_bytes is None:
        return UNSET
    if 0 < size_bytes < MIB or size_bytes % MIB == 0:
        return format_bytes(int(size_bytes))
    return describe_bytes(size_bytes)


def cpu_of(size: Size) -> str:
    return _request_and_limit(size.cpu_request_cores, size.cpu_limit_cores, cores)


def memory_of(size: Size) -> str:
    return _request_and_limit(size.memory_request_bytes, size.memory_limit_bytes, memory)


def _request_and_limit(
    request: float | None, limit: float | None, write: Callable[[float | None], str]
) -> str:
    """Writes `500m` for a request alone, `500m/2` with a limit, and `-/2` for a limit alone."""
    return write(request) if limit is None else f"{'-' if request is None else write(request)}/{write(limit)}"


def size(value: Size) -> str:
    """Writes `1g.5gb, CPU 500m, memory 4Gi/4Gi`."""
    device = f"{gpu(value.gpu)}, " if value.gpu else ""
    return f"{device}CPU {cpu_of(value)}, memory {memory_of(value)}"


def hours(amount: float | None) -> str:
    """Writes the number without a unit: `1,234`, `8.5`, `0.02`."""
    if amount is None:
        return UNKNOWN
    places = 0 if abs(amount) >= 10 else 1 if abs(amount) >= 1 else 2
    return f"{round(amount, places) + 0.0:,.10g}"


def money(amount: float | None, prices: Prices | None) -> str:
    """Writes `1,234 USD` or `3.50 USD`. A dollar sign would start a formula in Markdown."""
    if amount is None or prices is None:
        return UNKNOWN
    places = 0 if abs(amount) >= 100 or amount == 0 else 2
    return f"{round(amount, places) + 0.0:,.{places}f} {prices.currency}"


def percent(share: float | None) -> str:
    if share is None:
        return UNKNOWN
    return f"{share:.1%}" if 0 < share < 0.01 else f"{share:.0%}"


def slowdown(value: Slowdown) -> str:
    """Writes `1.20x (1.05x to 1.40x)`."""
    spread = f" ({value.low:.2f}x to {value.high:.2f}x)" if value.high - value.low >= 0.005 else ""
    return f"{value.expected:.2f}x{spread}"


def main_risk(entry: Recommendation, model: ModelName) -> str:
    """Says how much slower the advised GPU makes the work, to stand beside the advice; or gives ""."""
    outcome = entry.outcome(model)
    if outcome.request_slowdown or entry.size(model).gpu == entry.current.gpu:
        return slower_requests(outcome.request_slowdown)
    most = round(outcome.slowdown.high, 2) if outcome.slowdown else 1
    if most <= 1:
        return ""
    cells = ", and a cell that fills the GPU much longer" if entry.lifecycle == "interactive" else ""
    return f"work takes up to {most:g}x as long{cells}"


def gpus(amount: float) -> str:
    """Writes an average number of GPUs: `1 GPU`, `2.5 GPUs`."""
    number = hours(amount)
    return f"{number} {'GPU' if number == '1' else 'GPUs'}"


def period(span: Period) -> str:
    """Writes `2026-12-10 05:30 to 2026-12-25 05:30 UTC (15 days)`."""
    seconds = (span.end - span.start).total_seconds()
    return f"{moment(span.start)} to {moment(span.end)} UTC ({length(seconds)})"


def idle_remedy(entry: Recommendation) -> str:
    """Says what to do about an idle GPU, in a word or two."""
    if entry.waits_for_work:
        return "sleep" if any(option.scale_to_zero for option in entry.alternatives) else "share"
    return "stop" if entry.should_stop else "drop GPU"
