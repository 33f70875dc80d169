"""What each container held and cost over the hours that it ran, and what each model would have saved."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import NamedTuple

from models.costs.prices import CardPrice, Charge, PriceList, gpu_hour, hourly
from models.costs.totals import rounded
from models.devices.catalog import Catalog, cards_held
from models.findings import FindingCode
from models.quantities import GIB
from models.report import Recommendation, Spend
from models.resize.pods import Pod
from models.size_changes import SizeChange
from models.sizes import MODEL_NAMES, Gpu, ModelName, Size
from models.sizing.statistics import total
from models.usage.buckets import HOUR_SECONDS, Metric, Window
from models.usage.workloads import Workload, gpu_then


class Saving(NamedTuple):
    gpu_hours: float | None = None
    money: float | None = None
    run_cost: tuple[float, float] | None = None
    not_cheaper: tuple[float, float] | None = None  # the hourly prices of the smaller GPU and of today's


_Priced = tuple[Charge, float | None]  # with its part of the pod's hourly price
_Rate = tuple[float | None, float | None]  # cards held, and the hourly price
_Period = tuple[float, float | None, float | None]  # hours at one size, the cards held, and the hourly price


class EntryCosts(NamedTuple):
    spend: Spend
    savings: Mapping[ModelName, Saving]
    changes: tuple[SizeChange, ...] = ()  # the entry's, priced


class Rates:
    """A price list, ready to look up by an entry's `gpu_model`."""

    def __init__(self, prices: PriceList, catalog: Catalog) -> None:
        self.prices = prices
        self.catalog = catalog
        self.cards = {card.id: card for card in catalog.models}
        self.card_prices = prices.by_card(catalog)
        self._gpus: dict[tuple[object, ...], tuple[float | None, float | None, CardPrice | None]] = {}

    def charge(self, entry: Recommendation, size: Size, gpu: Gpu | None, card_id: str | None) -> Charge:
        # A bundle bills requests. Use stands in for those that are unknown, unless they go with a new GPU.
        by_use = self.prices.billing != "bundle" or (entry.target is None and gpu == entry.current.gpu)
        cores, gib = _host_amounts(entry, size, by_use)
        if gpu is None:
            return Charge(cores, gib)
        key = (gpu.count, gpu.profile, gpu.share, card_id)
        if key not in self._gpus:
            card, price = self.cards.get(card_id or ""), self.card_prices.get(card_id or "")
            self._gpus[key] = cards_held(gpu, card), gpu_hour(gpu, card, price), price
        return Charge(cores, gib, *self._gpus[key])


def costs_of(pod: Pod, window: Window, rates: Rates) -> Iterator[tuple[Recommendation, EntryCosts]]:
    """Prices the pod at today's sizes, at earlier ones and at each model's, and gives each entry its part."""
    pairs = list(zip(pod.entries, pod.workloads, strict=True))
    charges = [_charge(entry, entry.current, workload, rates) for entry, workload in pairs]
    now = list(zip(charges, _hourly_parts(pod, charges, rates.prices), strict=True))
    advised, not_cheaper = {}, {}
    for model in MODEL_NAMES:
        after = [_charge(entry, _priced_size(entry, model), workload, rates) for entry, workload in pairs]
        advised[model] = list(zip(after, _hourly_parts(pod, after, rates.prices), strict=True))
        not_cheaper[model] = _not_cheaper(pod, now, advised[model], rates.prices)
    for index, (entry, workload) in enumerate(pairs):
        if not entry.observed.held_hours:
            yield entry, EntryCosts(Spend(), dict.fromkeys(MODEL_NAMES, Saving()), entry.changes)
            continue
        rate_at = partial(_rate_at, pod, charges, index, rates)
        past = [(hours, *rate_at(size)) for size, hours in _earlier_sizes(entry, workload, window).items()]
        spend = _spend(entry, now[index], past)
        savings = {
            model: _saving(
                entry, model, spend, now[index], advised[model][index], not_cheaper[model].get(index)
            )
            for model in advised
        }
        yield entry, EntryCosts(spend, savings, tuple(_priced(change, rate_at) for change in entry.changes))


def _rate_at(pod: Pod, charges: Sequence[Charge], index: int, rates: Rates, size: Size) -> _Rate:
    """Returns the cards that one container holds at another size, and its part of the pod's hourly price."""
    charge = _charge(pod.entries[index], size, pod.workloads[index], rates)
    then = [*charges[:index], charge, *charges[index + 1 :]]
    return charge.cards, _hourly_parts(pod, then, rates.prices)[index]


def _priced(change: SizeChange, rate_at: Callable[[Size], _Rate]) -> SizeChange:
    """Gives a change's saving its GPU-hours and its money."""
    if (saving := change.saving) is None:
        return change
    gpu_hours, money = (
        None if old is None or new is None else rounded(saving.at_rates(old, new))
        for old, new in zip(rate_at(saving.baseline), rate_at(change.after), strict=True)
    )
    return change.model_copy(
        update={"saving": saving.model_copy(update={"gpu_hours": gpu_hours, "money": money})}
    )


def _not_cheaper(
    pod: Pod, now: Sequence[_Priced], advised: Sequence[_Priced], prices: PriceList
) -> dict[int, tuple[float, float]]:
    """Finds the containers whose smaller GPU is no cheaper than today's, with both hourly prices."""
    found = {}
    for index, ((before, rate), (after, new_rate)) in enumerate(zip(now, advised, strict=True)):
        if not (before.cards and after.cards and after.cards < before.cards):
            continue
        small, large = after.gpu_hour, before.gpu_hour
        if prices.billing == "bundle":  # today's GPU, with today's CPU and memory or with the advised
            kept = [charge for charge, _ in advised]
            kept[index] = before._replace(cores=after.cores, gib=after.gib)
            small, large = new_rate, rate and min(rate, _hourly_parts(pod, kept, prices)[index] or rate)
        if small and large and small >= large * (1 - 1e-9):
            found[index] = (small, large)
    return found


def _has_gpu_telemetry(entry: Recommendation) -> bool:
    return entry.observed.gpu_mean_share is not None or entry.observed.gpu_peak_share is not None


def _priced_size(entry: Recommendation, model: ModelName) -> Size:
    """Returns the size to price. A GPU that nobody measured stays as it is, and so saves nothing."""
    size = entry.size(model)
    if _has_gpu_telemetry(entry) or size.gpu == entry.current.gpu:
        return size
    return size.model_copy(update={"gpu": entry.current.gpu})


def _host_amounts(entry: Recommendation, size: Size, by_use: bool) -> tuple[float | None, float | None]:
    """Returns the cores and GiB to bill. With no request today, use is billed, so adding one is free."""
    cores: float | None = size.reserved_cores
    size_bytes = size.reserved_bytes
    if by_use and entry.current.reserved_cores is None:
        cores = entry.observed.cpu_mean_cores
    if by_use and entry.current.reserved_bytes is None:
        size_bytes = entry.observed.memory_peak_bytes
    return cores, None if size_bytes is None else size_bytes / GIB


def _charge(entry: Recommendation, size: Size, workload: Workload | None, rates: Rates) -> Charge:
    charge = rates.charge(entry, size, size.gpu, entry.gpu_model)
    whole = size.gpu is not None and size.gpu.is_exclusive
    if whole and workload and any(device.shared for pod in workload.pods for device in pod.devices):
        return charge._replace(cards=None, gpu_hour=None)  # shared with others, by an unknown number
    return charge


def _hourly_parts(pod: Pod, charges: Sequence[Charge], prices: PriceList) -> list[float | None]:
    """Splits the pod's hourly price. An init container runs alone, on the GPU that its pod holds."""
    together = [charge for entry, charge in zip(pod.entries, charges, strict=True) if not entry.init]
    covered = prices.billing != "additive" and any(charge.has_gpu for charge in together)
    parts = hourly(together, prices)
    for index, charge in enumerate(charges):
        if pod.entries[index].init:
            parts.insert(index, 0.0 if covered and not charge.has_gpu else hourly([charge], prices)[0])
    return parts


def _earlier_sizes(entry: Recommendation, workload: Workload | None, window: Window) -> dict[Size, float]:
    """Returns the hours that pods ran at each size other than today's, which were paid for too."""
    hours: dict[Size, float] = {}
    for pod in workload.pods if workload else ():
        if pod.size is not None and pod.size != entry.current:
            size = pod.size.model_copy(update={"gpu": gpu_then(pod, pod.size.gpu, entry.current.gpu)})
            seconds = total(pod.usage.within(window), Metric.RUNNING_SECONDS)
            hours[size] = hours.get(size, 0) + seconds / HOUR_SECONDS
    return hours


def _idle_hours(entry: Recommendation) -> float:
    """Returns the pod-hours of the idle stretch, which ends when the last pod was last seen."""
    idle, running = entry.observed.gpu_idle_hours or 0, entry.observed.running_hours
    if not idle or not entry.runs:
        return min(idle, running)
    start = max(run.end for run in entry.runs) - timedelta(hours=idle)
    seconds = sum((run.end - max(run.start, start)).total_seconds() for run in entry.runs if run.end > start)
    return min(max(seconds / HOUR_SECONDS, idle), running)


def _times(amount: float | None, hours: float) -> float | None:
    return None if amount is None else rounded(amount * hours)


def _spend(entry: Recommendation, now: _Priced, past: Sequence[_Period]) -> Spend:
    charge, rate = now
    hours = max(entry.observed.held_hours - sum(period[0] for period in past), 0)
    periods = [(hours, charge.cards, rate), *past]
    held = _sum_over([(hours, cards) for hours, cards, _ in periods])
    money = _sum_over([(hours, rate) for hours, _, rate in periods])
    if not charge.has_gpu:
        return Spend(gpu_hours_held=held or None, money=money)
    busy = entry.observed.gpu_mean_share
    doubted = any(
        map(entry.has, (FindingCode.GPU_SHARED, FindingCode.SIGNALS_DISAGREE, FindingCode.GPU_VIDEO))
    )
    idle, ran = _idle_hours(entry), entry.observed.running_hours / entry.observed.held_hours
    return Spend(
        gpu_hours_held=held,
        gpu_hours_used=None if busy is None or doubted else _times(held, min(busy, 1) * ran),
        gpu_hours_idle=_capped(_times(charge.cards, idle), held) if idle else None,
        money=money,
        money_idle=_capped(_times(rate, idle), money) if idle else None,
    )


def _sum_over(periods: Sequence[tuple[float, float | None]]) -> float | None:
    if any(amount is None for _, amount in periods):
        return None
    return rounded(sum(hours * (amount or 0) for hours, amount in periods))


def _capped(amount: float | None, bill: float | None, taken: float | None = None) -> float | None:
    return None if amount is None or bill is None else rounded(min(amount, bill - (taken or 0)))


def _saving(
    entry: Recommendation,
    model: ModelName,
    spend: Spend,
    now: _Priced,
    after: _Priced,
    not_cheaper: tuple[float, float] | None,
) -> Saving:
    """Computes what a model saves. Idle hours are left out, because stopping the workload frees those."""
    hours = entry.observed.running_hours - _idle_hours(entry)
    slowdown = entry.outcome(model).slowdown
    if entry.lifecycle != "batch" or _priced_size(entry, model).gpu == entry.current.gpu:
        slowdown = None  # a service holds its slice for the same hours, however fast it is
    longer = slowdown.expected if slowdown else 1.0

    def saved(before: float | None, then: float | None) -> float | None:
        return None if before is None or then is None else (before - then * longer) * hours

    measured = now[0].has_gpu and _has_gpu_telemetry(entry)
    gpu_hours = saved(now[0].cards, after[0].cards) if measured else None
    pairs = (after[0].gpu_hour, now[0].gpu_hour), (after[0].cards, now[0].cards)
    ratio = next((new / old for new, old in pairs if new and old), None)
    run_cost = (rounded(ratio * slowdown.low), rounded(ratio * slowdown.high)) if slowdown and ratio else None
    money = saved(now[1], after[1])
    if not_cheaper and money and money < 0 and entry.target is None and entry.current.reserved_bytes is None:
        money = None  # today's price is from use; its unknown request may cost more
    return Saving(
        not_cheaper=not_cheaper,
        gpu_hours=_capped(gpu_hours, spend.gpu_hours_held, spend.gpu_hours_idle),
        money=_capped(money, spend.money, spend.money_idle),
        run_cost=run_cost,
    )
