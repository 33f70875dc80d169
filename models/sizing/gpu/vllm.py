"""How far vLLM's reservation could be lowered. It is the weights and a cache; only unused cache can go."""

import math
import re
from typing import NamedTuple

from models.devices.catalog import GpuModel, MigProfile
from models.findings import FindingCode
from models.quantities import MIB
from models.report import Alternative, FlagValue, GpuNeed
from models.runtimes.parsing import WEIGHTS_ANNOTATION, SettingValue, weights_mib
from models.sizing.context import SizingContext
from models.sizing.gpu.slices import request_for, shortfall
from models.usage.buckets import Metric

RUNTIME = "vLLM"

_CAUTION = "Load-test it first; the cache must still hold one request of --max-model-len."
_KV_HEADROOM = 2.0  # a full cache preempts requests, and traffic is burstier than a scrape shows
_SLICE_RESERVATION = 0.9  # vLLM's default, which leaves room for what it does not count
_SAME_MEMORY = 0.95  # profiles of one nominal size differ a little in what is usable
_RUNTIME_MIB = 2048  # activations and CUDA graphs
_LOG_LINE = '"Model loading took" in its start-up log'
_EXPERTS = re.compile(r"(?<![a-z])(?:moe|\d+b-\d+e)(?![a-z])")  # may count only the parameters of one token
_WIDE = re.compile(r"--dtype[= ]float(?:32)?(?!\w)")
_PARAMETERS = re.compile(r"(?<![a-z0-9.])(?:(\d{1,2})x)?(\d{1,3}(?:\.\d{1,2})?)b(?![a-z0-9])")
_SHARE_FLAG = "--gpu-memory-utilization"


class _Offer(NamedTuple):
    text: str
    profile: MigProfile | None = None
    value: str | None = None  # for the flag: on that slice, or else on today's GPU


def advise_on_cache(
    context: SizingContext, card: GpuModel | None, need: GpuNeed | None, flag: SettingValue | None
) -> str:
    """Says how far its KV cache's peak lets the reservation fall, and offers that as an alternative.

    `flag` is the setting in force, if any is given.
    """
    timeline, held = context.history("gpu memory"), context.workload.current.gpu
    used, reserved = timeline.peak(Metric.KV_CACHE_PEAK), timeline.peak(Metric.GPU_MEMORY_PEAK) or 0
    name = flag.name if flag else _SHARE_FLAG
    if used is None or held is None:
        return f"Scrape its metrics for KV-cache advice, or lower {name} under a load test."
    if not 0 <= used <= 1:
        return "Its KV-cache metric is not a share from 0 to 1, so no lower setting is worked out."
    seen, kept = f"Its KV cache peaked at {used:.0%}", max(used * _KV_HEADROOM, 0.05)
    if used > 0.25 and timeline.peak(Metric.QUEUE_PEAK):
        return f"{seen} and requests had to queue, so it needs what it reserves."
    if kept > 0.9:
        return f"{seen}, and twice the peak is kept for bursts, so it needs what it reserves."
    if held.count > 1 or not held.is_exclusive or context.has(FindingCode.DISTRIBUTED):
        return f"{seen}, but no setting is worked out for several GPUs or a share of one. Load-test {name}."
    if card is None or need is None:
        return f"{seen}, but too little is known of its GPU's work to give a setting. Load-test {name}."
    now = card.profile(held.profile)
    if flag and flag.setting.sets != "gpu-memory-share":
        offer = _smaller_cache(card, now, need, reserved, kept, flag)
    else:
        offer = _smaller_share(context, card, now, need, reserved, kept, flag and flag.value)
    if isinstance(offer, str):
        return f"{seen}, but {offer}."
    message = f"{seen}. {offer.text} {_CAUTION}"
    gpu = offer.profile and request_for(context, card, offer.profile)
    lower = FlagValue(name=name, value=offer.value) if offer.value and name.startswith("--") else None
    context.alternatives.append(Alternative(type="lower-reservation", message=message, gpu=gpu, flag=lower))
    return message


def _smaller_cache(
    card: GpuModel, now: MigProfile | None, need: GpuNeed, reserved: float, kept: float, flag: SettingValue
) -> _Offer | str:
    """Offers a lower value for a cache that is given as an amount, or says why there is none."""
    if flag.value is None or flag.value / MIB >= reserved:
        return f"the value of {flag.name} cannot be read or makes no sense"
    if flag.setting.sets == "count":
        blocks = str(math.ceil(flag.value * kept))
        return _Offer(f"{flag.name} {blocks} would do, in place of {flag.value:.0f}.", value=blocks)
    cache = math.ceil(flag.value / MIB * kept)
    wanted = reserved - flag.value / MIB + cache
    profile = _slice_for(card, now, need.model_copy(update={"memory_mib": wanted / _SLICE_RESERVATION}))
    text = (
        f"{flag.name} {cache * MIB} ({cache:,} MiB) would do, and it would then hold about {wanted:,.0f} MiB"
    )
    text += f", which fits a {profile.name} slice." if profile else "."
    return _Offer(text, profile, str(cache * MIB))


def _smaller_share(
    context: SizingContext,
    card: GpuModel,
    now: MigProfile | None,
    need: GpuNeed,
    reserved: float,
    kept: float,
    share: float | None,
) -> _Offer | str:
    """Offers a lower --gpu-memory-utilization, or says why there is none."""
    stated = context.workload.stated_weights
    known = _named_weights(context, reserved) if stated is None else _stated_weights(stated, reserved)
    if isinstance(known, str):
        return known
    if known is None:
        state = f"Annotate it {WEIGHTS_ANNOTATION} with that size, and the next report gives the setting."
        return _Offer(f"{_with_unknown_weights(card, now, need, reserved, kept)} {state}")
    weights, basis = known
    wanted = weights + kept * (reserved - weights)
    # The peak may be from before a lower setting or a smaller GPU, and the advice must still be lower.
    if wanted > min(reserved, card.usable_mib(now) * (share or _SLICE_RESERVATION)) * 0.9:
        return f"with {basis} and twice that peak, little would be freed"
    setting = math.ceil(wanted / card.usable_mib(now) * 20) / 20
    profile = _slice_for(card, now, need.model_copy(update={"memory_mib": wanted / _SLICE_RESERVATION}))
    text = f"With {basis}, about {wanted:,.0f} MiB would do: --gpu-memory-utilization {setting:g} here"
    if profile:
        most = _most_weights_gib(card, profile, reserved, kept)
        text += (
            f", or {_SLICE_RESERVATION:g} on a {profile.name} slice if {_LOG_LINE} is {most:g} GiB or less"
        )
    return _Offer(f"{text}.", profile, f"{_SLICE_RESERVATION if profile else setting:g}")


def _with_unknown_weights(
    card: GpuModel, now: MigProfile | None, need: GpuNeed, reserved: float, kept: float
) -> str:
    """Tells the owner how to work out the setting, and how small the weights must be for a slice."""
    fixed = (_RUNTIME_MIB + kept * (reserved - _RUNTIME_MIB)) / 1024
    text = (
        f"The weights' size is unknown: read {_LOG_LINE}, add {math.ceil(fixed * 10) / 10:g} GiB, and divide "
        f"by {card.usable_mib(now) / 1024:.1f} for --gpu-memory-utilization here."
    )
    most_mib = max(map(card.usable_mib, _smaller(card, now)), default=0)
    profile = _slice_for(card, now, need.model_copy(update={"memory_mib": most_mib * _SAME_MEMORY}))
    if profile is None or (most := _most_weights_gib(card, profile, reserved, kept)) < 1:
        return text
    billions = math.floor(most * 2**30 / 2e9 * 10) / 10
    return (
        f"{text} Only if the log says {most:g} GiB or less ({billions:g} billion parameters at 16 bits) "
        f"would {_SLICE_RESERVATION:g} on a {profile.name} slice do."
    )


def _most_weights_gib(card: GpuModel, profile: MigProfile, reserved: float, kept: float) -> float:
    room = (card.usable_mib(profile) * _SLICE_RESERVATION - kept * reserved) / (1 - kept)
    return math.floor((room - _RUNTIME_MIB) / 1024 * 10) / 10


def _stated_weights(text: str, reserved: float) -> tuple[float, str] | str:
    """Returns the MiB of weights and runtime by the annotation, with their basis; or what is wrong."""
    mib = weights_mib(text)
    if mib is None:
        return f"its annotation {WEIGHTS_ANNOTATION} is not a size; write it with a unit, as in 15Gi"
    if mib >= reserved:
        return f"its annotation {WEIGHTS_ANNOTATION} states more than it holds on the GPU; correct that"
    return mib + _RUNTIME_MIB, f"the {mib / 1024:.3g} GiB of weights that its annotation states"


def _named_weights(context: SizingContext, reserved: float) -> tuple[float, str] | None:
    """Estimates the weights from the parameter count in the model's name, since no metric has them."""
    arguments = " ".join(context.workload.program.arguments).lower()
    names = arguments if _PARAMETERS.search(arguments) else f"{arguments} {context.workload.key.name}"
    # A draft model is loaded beside the main one.
    billions = sum({int(experts or 1) * float(count) for experts, count in _PARAMETERS.findall(names)})
    bits = 32 if _WIDE.search(arguments) else 16
    weights = billions * 1e9 * bits / 8 / 2**20 + _RUNTIME_MIB
    if not billions or weights >= reserved or _EXPERTS.search(names):
        return None
    return weights, f"{bits}-bit weights for the {billions:g} billion parameters in the model's name"


def _smaller(card: GpuModel, now: MigProfile | None) -> list[MigProfile]:
    return [profile for profile in card.profiles if card.card_share(profile) < card.card_share(now)]


def _slice_for(card: GpuModel, now: MigProfile | None, need: GpuNeed) -> MigProfile | None:
    return next((profile for profile in _smaller(card, now) if not shortfall(card, profile, need)), None)
