"""Sharing a card without MIG: a fraction for Run:ai, KAI or HAMi, or a number of time-sliced replicas."""

import math

import numpy as np

from models.devices.catalog import GpuModel
from models.devices.nvidia import SHARED_SUFFIX, WHOLE_GPU, time_slicing_config
from models.devices.requests import FRACTION_RESOURCE, gpu_limits
from models.devices.schedulers import HAMI_OFF_SWITCH, SCHEDULER_NAMES, CardSharing
from models.findings import FindingCode
from models.report import Alternative, GpuNeed, Outcome
from models.sizes import Gpu, ModelName, Scheduler, Share
from models.sizing.context import SizingContext
from models.sizing.gpu.load import SATURATED, GpuLoad, compute_cap
from models.sizing.gpu.slices import node_types
from models.sizing.gpu.slowdown import Part, outcome_of, request_slowdown, too_slow
from models.sizing.timeline import mean_activity
from models.usage.buckets import BUCKET_SECONDS, DAY_SECONDS, HOUR_SECONDS
from models.wording import slower_requests

_STEP = 0.05
_LARGEST = 0.75  # what is left of the card beyond this is too little for a neighbour
_MOST_REPLICAS = 8  # each adds a CUDA context and a wait for its turn
_OVERSOLD = 1.1  # times the catalogue's memory; a card without ECC has a sixteenth more
_NOT_ISOLATED: dict[Scheduler, str] = {
    "kai": "KAI enforces neither memory nor compute by default, so a neighbour can take both",
    "runai": "Run:ai caps memory, but by default not compute, and a fault can reach the neighbours",
    "hami": "HAMi caps memory and compute in software, but isolates neither bandwidth nor faults",
}


def sharing_of(context: SizingContext, card: GpuModel, held: Gpu) -> CardSharing | None:
    """Finds the scheduler that would share its card, by its pods, by `--sharing`, or else by the nodes."""
    seen = [node.sharing for node in node_types(context, card) if node.sharing]
    named = context.workload.placement.scheduler or "default-scheduler"
    by = held.scheduler or SCHEDULER_NAMES.get(named) or context.options.sharing
    # HAMi's webhook takes over the pods of the default scheduler. KAI serves only those that name it.
    by = by or ("hami" if named == "default-scheduler" and any(each.by == "hami" for each in seen) else None)
    if by is None:
        return None
    own = [each for each in seen if each.by == by] or [CardSharing(by=by, enforces_memory=by != "kai")]
    switch = context.workload.program.environment.get(HAMI_OFF_SWITCH, "false")
    enforces = switch.lower() in ("false", "0") and all(
        each.enforces_memory and (each.memory_mib or 0) <= card.memory_mib * _OVERSOLD for each in own
    )
    return CardSharing(by=by, enforces_memory=enforces, obstacle=own[0].obstacle)


def takes_fractions(context: SizingContext, held: Gpu, sharing: CardSharing) -> bool:
    """Tells whether a fraction is its size, and no alternative. Another scheduler would give it no GPU."""
    if held.scheduler:
        return True
    workload = context.workload
    if held.profile or context.options.sharing != sharing.by:
        return False
    return sharing.by == "hami" or workload.placement.scheduler in SCHEDULER_NAMES or workload.target is None


def beyond_the_caps(context: SizingContext, needs: dict[ModelName, GpuNeed]) -> dict[ModelName, GpuNeed]:
    """Raises the need to twice any cap on the cores that held a pod back, since that hid what it wanted."""
    cap, day = 0.0, np.ones(DAY_SECONDS // BUCKET_SECONDS)
    for pod in context.history("gpu").pods:
        own = compute_cap(pod.size.gpu if pod.size else None)
        for gpu in pod.devices if cap < own < 1 else ():
            buckets = np.convolve(mean_activity(gpu.usage) >= SATURATED * own, day).max()
            cap = own if buckets * BUCKET_SECONDS >= HOUR_SECONDS else cap
    if not cap:
        return needs
    seen = f"A pod was at its cap of {cap:.0%} of the cores for an hour or more of one day."
    context.add_step("gpu", f"{seen} That hides what it needs, so it gets at least twice as much.")
    return {
        model: need.model_copy(update={"compute_share": max(need.compute_share, min(2 * cap, 1))})
        for model, need in needs.items()
    }


class Fractions:
    """Sizes the fractions of one workload, for one scheduler."""

    def __init__(
        self, context: SizingContext, card: GpuModel, held: Gpu, load: GpuLoad, sharing: CardSharing
    ) -> None:
        self._context, self._card, self._held, self._load, self._sharing = context, card, held, load, sharing
        self._usable_mib = card.shareable_mib

    def choose(self, needs: dict[ModelName, GpuNeed]) -> dict[ModelName, Gpu]:
        """Picks each model's request, and records its slowdown as an outcome."""
        context, held, by = self._context, self._held, self._sharing.by
        chosen = {
            model: self._instead_of_held(wanted, needs[model])
            for model, wanted in self._smallest(needs, explain=True).items()
        }
        for model, gpu in chosen.items():
            parts = (Part.of_fraction(self._compute_share(each)) for each in (held, gpu))
            context.outcomes[model] = outcome_of(context, self._load, needs[model], *parts)
            context.add_step(
                "gpu", f"{'It stays at' if gpu == held else 'That takes'} {_describe(gpu)}.", model
            )
        if any(gpu.share and gpu != held for gpu in chosen.values()):
            text = f"A fraction is not a partition: {_NOT_ISOLATED[by]}."
            if (
                by != "hami"
                and not held.share
                and context.workload.placement.scheduler not in SCHEDULER_NAMES
            ):
                text += f" The pod must set schedulerName: {by}-scheduler, or it gets no GPU at all."
            context.add_finding(FindingCode.GPU_FRACTION, text)
        return chosen

    def offer(self, needs: dict[ModelName, GpuNeed]) -> None:
        """Offers the fractions that `--accept share` would take, if the need leaves room for a neighbour."""
        sizes = self._smallest(needs, explain=False)
        if (gpu := sizes["performance"]).share:
            text = f"Ask for {_describe(gpu)}. {_NOT_ISOLATED[self._sharing.by]}."
            option = Alternative(type="fraction", message=text, gpu=gpu, cost_gpu=sizes["cost"])
            self._add(option, self._compute_share(gpu))

    def offer_without_scheduler(self, need: GpuNeed) -> None:
        """Says what each scheduler would be asked for, and how the device plugin could share the card."""
        hami = Fractions(self._context, self._card, self._held, self._load, CardSharing(by="hami"))
        if (gpu := self._request(need)).share is None:
            return
        text = f"With Run:ai or KAI, ask for {_describe(gpu)}; with HAMi, {_describe(hami._request(need))}. "
        text += " ".join(f"{limits}." for limits in _NOT_ISOLATED.values())
        self._add(Alternative(type="fraction", message=text, gpu=gpu), self._compute_share(gpu))
        if (replicas := min(math.floor(1 / self._share_needed(need)), _MOST_REPLICAS)) > 1:
            turn = Share(by="time-slicing", fraction=1 / replicas)
            text = (
                f"{replicas} pods like this fit on one {self._card.id}: set replicas: {replicas} under the "
                "device plugin's timeSlicing, with the config that `recommend explain` prints. That changes "
                "every card of a node, and isolates neither memory, compute nor faults."
            )
            gpu, config = (
                Gpu(resource=WHOLE_GPU + SHARED_SUFFIX, count=1, share=turn),
                time_slicing_config(replicas),
            )
            self._add(Alternative(type="time-slicing", message=text, gpu=gpu, config=config), 1 / replicas)

    def _add(self, option: Alternative, share: float) -> None:
        """Adds the alternative, with what it does to the work when neighbours take the rest of the card."""
        context, part, text = self._context, Part.of_fraction(share), option.message
        factor = request_slowdown(context, Part(), part)
        for effect in (too_slow(context, "performance", self._load, part, 0), slower_requests(factor)):
            text += f" Held to that share, {effect}." if effect else ""
        context.alternatives.append(option.model_copy(update={"message": text, "request_slowdown": factor}))

    def _smallest(self, needs: dict[ModelName, GpuNeed], explain: bool) -> dict[ModelName, Gpu]:
        """Finds each model's smallest fraction that covers its need and is fast enough."""
        found: dict[ModelName, Gpu] = {}
        compute = 0.0  # performance may not go below the choice of cost
        for model, need in needs.items():
            compute, refusal, half = max(need.compute_share, compute), None, self._usable_mib // 2
            if model == "performance" and self._usable_mib / 3 < need.memory_mib < half:
                need = need.model_copy(update={"memory_mib": half})
                refusal = "Only two such pods fit on a card, so it gets half of the card's memory."
            while True:
                gpu = found[model] = self._request(need.model_copy(update={"compute_share": compute}))
                share = self._compute_share(gpu)
                if share >= self._compute_share(self._held):  # no slower than today
                    break
                paid = max(share, self._memory_share(gpu))
                if not (reason := too_slow(self._context, model, self._load, Part.of_fraction(share), paid)):
                    break
                compute, refusal = (
                    _stepped(max(compute, share) + _STEP / 2),
                    f"Not {_describe(gpu)}: {reason}.",
                )
            if refusal and explain:
                self._context.add_step("gpu", refusal, model)
        return found

    def _instead_of_held(self, wanted: Gpu, need: GpuNeed) -> Gpu:
        """Keeps the request in use unless it is outgrown or clearly too large, so that advice is stable."""
        held, now = self._held, self._memory_share(self._held)
        has_room = now * self._card.memory_mib >= (self._load.memory_peak_mib + need.memory_mib) / 2
        cap = held.share.compute_percent if held.share else None
        if has_room and not (cap and cap < need.compute_share * 100):
            is_smaller = self._memory_share(wanted) < now - _STEP - 1e-9
            return wanted if is_smaller and not self._context.blocking_finding("gpu") else held
        if not (wanted.share and wanted.share.by == "hami" and held.share):
            return wanted
        # While it lacks one of the two, what it would use of the other is not known.
        memory = max(wanted.share.memory_mib or 0, round(now * self._card.memory_mib))
        percent = cap and max(wanted.share.compute_percent or 0, cap)
        return wanted.model_copy(
            update={"share": Share(by="hami", memory_mib=memory, compute_percent=percent)}
        )

    def _share_needed(self, need: GpuNeed) -> float:
        return max(need.memory_mib / self._usable_mib, need.compute_share, need.bandwidth_share or 0)

    def _request(self, need: GpuNeed) -> Gpu:
        """Builds the request for a fraction: as an amount if the pod or KAI's isolator goes by one."""
        fraction, by, held = _stepped(self._share_needed(need)), self._sharing.by, self._held.share
        if fraction > _LARGEST:
            return Gpu(resource=WHOLE_GPU, count=1)
        if by == "hami":
            percent: int | None = round(_stepped(max(need.compute_share, _STEP)) * 100)
            if held and not held.compute_percent:  # its owner left the cores uncapped
                percent = held.compute_percent
            memory = min(math.ceil(need.memory_mib / 256) * 256, int(fraction * self._usable_mib))
            return Gpu(
                resource=WHOLE_GPU, count=1, share=Share(by=by, memory_mib=memory, compute_percent=percent)
            )
        if held.memory_mib if held else by == "kai" and self._sharing.enforces_memory:
            share = Share(by=by, memory_mib=int(fraction * self._usable_mib))
        else:
            share = Share(by=by, fraction=fraction)
        return Gpu(resource=FRACTION_RESOURCE, count=1, share=share)

    def _memory_share(self, gpu: Gpu) -> float:
        if gpu.share and gpu.share.memory_mib:
            return gpu.share.memory_mib / self._card.memory_mib
        return (gpu.share and gpu.share.fraction) or 1.0

    def _compute_share(self, gpu: Gpu) -> float:
        """Returns the compute that the request can count on beside busy neighbours, or HAMi's cap."""
        if gpu.share and gpu.share.by == "hami":
            return compute_cap(gpu)
        return min(self._memory_share(gpu), 1.0)


def keep_turn(context: SizingContext, card: GpuModel, held: Gpu, needs: dict[ModelName, GpuNeed]) -> None:
    """Keeps a time-sliced GPU, whose size is its node's, and says how the pod's own need compares."""
    need, turn = needs["performance"], held.share.fraction if held.share else None
    message = (
        f"Its card is time-sliced. It needs {need.memory_mib:,.0f} MiB and {need.compute_share:.0%} of a card"
    )
    if turn and max(need.memory_mib / card.memory_mib, need.compute_share) > turn:
        message += f", more than its {turn:.0%}. Give it a whole card, or a node with fewer replicas."
    else:
        message += ". A share's size is set for the whole node, so it is kept."
    context.outcomes.update({model: Outcome(gpu_need=needs[model]) for model in needs})
    context.add_finding(FindingCode.GPU_SHARED, message, "gpu")


def _stepped(share: float) -> float:
    return round(math.ceil(round(share / _STEP, 6)) * _STEP, 2)


def _describe(gpu: Gpu) -> str:
    share = gpu.share
    if share is None:
        return "a whole card"
    if share.by != "hami":
        return (
            f'gpu-fraction: "{share.fraction:g}"' if share.fraction else f'gpu-memory: "{share.memory_mib}"'
        )
    limits = gpu_limits(Gpu(resource=WHOLE_GPU, count=1, share=share))
    return " and ".join(f"{name}: {value}" for name, value in limits.items() if value and name != WHOLE_GPU)
