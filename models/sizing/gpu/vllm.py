"""How far vLLM's reservation could be lowered. It is the weights and a cache; only unused cache can go.

vLLM does not start unless the cache holds one request of the greatest length, so that much always stays.
Without --max-model-len that length is the model's own, which we cannot see and which can need 16 GiB.
"""

import math
import re
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from models.devices.catalog import GpuModel, MigProfile
from models.findings import FindingCode
from models.kube.arguments import arguments_in
from models.quantities import MIB
from models.report import Alternative, FlagValue
from models.runtimes.parsing import (
    WEIGHTS_ANNOTATION,
    SettingValue,
    find_settings,
    is_commented_out,
    weights_mib,
)
from models.sizing.context import SizingContext
from models.sizing.gpu.load import GpuLoad
from models.sizing.gpu.slices import request_for, slices_that_do
from models.sizing.gpu.slowdown import Part, request_slowdown
from models.sizing.statistics import known
from models.usage.buckets import Metric
from models.usage.workloads import ContainerCommand
from models.wording import slower_requests

RUNTIME = "vLLM"

_KV_HEADROOM = 2.0  # a full cache preempts requests, and traffic is burstier than a scrape shows
_MOST_KEPT = 0.9  # of the cache; beyond this, a restart frees too little
# A model with sliding-window layers takes blocks in up to seven groups, and older servers count all of them
# as tokens. Each group but one needs only a window and a batch.
_MOST_GROUPS, _MOST_WINDOW_TOKENS = 7, 65536
_SPARE_WEIGHTS = 1.25  # a "7B" model has up to 8.5 billion parameters
_SLICE_RESERVATION = 0.9  # near vLLM's default, which leaves room for what it does not count
_SAME_MEMORY = 0.95  # profiles of one nominal size differ a little in what is usable
_RUNTIME_MIB = 2048  # activations and CUDA graphs
_UNSEEN_MIB = 3072  # large batches take this much more, and it must not come out of the least cache
_LOG_LINE = '"Model loading took" in its start-up log'
_EXPERTS = re.compile(r"(?<![a-z])(?:moe|\d+b-\d+e)(?![a-z])")  # may count only the parameters of one token
_WIDE = re.compile(r"--dtype[= ]float(?:32)?(?!\w)")
_PARAMETERS = re.compile(r"(?<![a-z0-9.])(?:(\d{1,2})x)?(\d{1,3}(?:\.\d{1,2})?)b(?![a-z0-9])")
_VARIABLE = re.compile(r"\$[({]?(\w+)[)}]?")
_MODEL_FLAGS = ("--model", "--model-id")  # the second is KServe's
_SHARE_FLAG, _LENGTH_FLAG = "--gpu-memory-utilization", "--max-model-len"

_SliceFinder = Callable[[float], MigProfile | None]
"""Finds the smallest slice that has so many MiB, is fast enough, and is smaller than today's GPU."""


class _Offer(NamedTuple):
    text: str
    profile: MigProfile | None = None
    value: str | None = None  # for the flag: on that slice, or else on today's GPU


def advise_on_cache(
    context: SizingContext, card: GpuModel | None, load: GpuLoad | None, flag: SettingValue | None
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
    if kept > _MOST_KEPT:
        return f"{seen}, and twice the peak is kept for bursts, so it needs what it reserves."
    if held.count > 1 or not held.is_exclusive or context.has(FindingCode.DISTRIBUTED):
        return f"{seen}, but no setting is worked out for several GPUs or a share of one. Load-test {name}."
    if card is None or load is None:
        return f"{seen}, but too little is known of its GPU's work to give a setting. Load-test {name}."
    least = _least_cache(context)
    if isinstance(least, str):
        message = f"{seen}, so {name} may be higher than it needs. {least}"
        context.alternatives.append(Alternative(type="lower-reservation", message=message))
        return message
    if least > _MOST_KEPT:
        return f"{seen}, but most of it is needed to start with its {_LENGTH_FLAG}. Lower that first."
    if least > kept:
        seen, kept = f"{seen}, and {least:.0%} is kept for one request of its {_LENGTH_FLAG}", least
    now = card.profile(held.profile)
    slice_for = partial(_slice_for, context, card, now, load)
    if flag and flag.setting.sets != "gpu-memory-share":
        offer = _smaller_cache(slice_for, reserved, kept, flag)
    else:
        offer = _smaller_share(context, card, now, slice_for, reserved, kept, least, flag and flag.value)
    if isinstance(offer, str):
        return f"{seen}, but {offer}."
    factor = request_slowdown(context, Part.of_slice(card, now), Part.of_slice(card, offer.profile or now))
    slower = f" On that slice, {slower_requests(factor)}." if factor else ""
    message = f"{seen}. {offer.text}{slower} Load-test it first."
    gpu = offer.profile and request_for(context, card, offer.profile)
    lower = FlagValue(name=name, value=offer.value) if offer.value and name.startswith("--") else None
    context.alternatives.append(
        Alternative(type="lower-reservation", message=message, gpu=gpu, flag=lower, request_slowdown=factor)
    )
    return message


def _least_cache(context: SizingContext) -> float | str:
    """Returns the share of today's cache without which vLLM may not start, or says what is missing."""
    program = context.workload.program
    lengths = [
        found.value
        for found in find_settings(context.options.runtimes[RUNTIME], program)
        if found.setting.name == _LENGTH_FLAG and not is_commented_out(found.location, program)
    ]
    tokens = known(context.history("gpu memory").container.get(Metric.KV_CACHE_TOKENS))
    missing = []
    if not lengths or None in lengths:
        missing.append(f"set {_LENGTH_FLAG} to the tokens of the longest request that it must serve")
    if not len(tokens):
        missing.append("scrape its metric vllm:cache_config_info, which has the cache's size")
    if missing:
        return (
            "No value is given, since vLLM does not start unless its cache holds one request of the greatest "
            f"length. To get one, {' and '.join(missing)}."
        )
    longest = max(filter(None, lengths))
    return min(longest * _MOST_GROUPS, longest + _MOST_WINDOW_TOKENS) / float(tokens.min())


def _smaller_cache(slice_for: _SliceFinder, reserved: float, kept: float, flag: SettingValue) -> _Offer | str:
    """Offers a lower value for a cache that is given as an amount, or says why there is none."""
    if flag.value is None or flag.value / MIB >= reserved:
        return f"the value of {flag.name} cannot be read or makes no sense"
    if flag.setting.sets == "count":
        blocks = str(math.ceil(flag.value * kept))
        return _Offer(f"{flag.name} {blocks} would do, in place of {flag.value:.0f}.", value=blocks)
    cache = math.ceil(flag.value / MIB * kept)
    wanted = reserved - flag.value / MIB + cache
    profile = slice_for(wanted / _SLICE_RESERVATION)
    text = (
        f"{flag.name} {cache * MIB} ({cache:,} MiB) would do, and it would then hold about {wanted:,.0f} MiB"
    )
    text += f", which fits a {profile.name} slice." if profile else "."
    return _Offer(text, profile, str(cache * MIB))


def _smaller_share(
    context: SizingContext,
    card: GpuModel,
    now: MigProfile | None,
    slice_for: _SliceFinder,
    reserved: float,
    kept: float,
    least: float,
    share: float | None,
) -> _Offer | str:
    """Offers a lower --gpu-memory-utilization, or says why there is none."""
    stated = context.workload.stated_weights
    found = _named_weights(context, reserved) if stated is None else _stated_weights(stated, reserved)
    if isinstance(found, str):
        return found
    if found is None:
        state = f"Annotate it {WEIGHTS_ANNOTATION} with that size, and the next report gives the setting."
        return _Offer(f"{_with_unknown_weights(card, now, slice_for, reserved, kept)} {state}")
    weights, basis = found
    kept = max(kept, least + _UNSEEN_MIB / max(reserved - weights, 1))
    wanted = weights + kept * (reserved - weights)
    # The peak may be from before a lower setting or a smaller GPU, and the advice must still be lower.
    if wanted > min(reserved, card.usable_mib(now) * (share or _SLICE_RESERVATION)) * 0.9:
        return f"with {basis}, little would be freed"
    setting = math.ceil(wanted / card.usable_mib(now) * 20) / 20
    profile = slice_for(wanted / _SLICE_RESERVATION)
    text = f"With {basis}, about {wanted:,.0f} MiB would do: --gpu-memory-utilization {setting:g} here"
    if profile:
        most = _most_weights_gib(card, profile, reserved, kept)
        text += (
            f", or {_SLICE_RESERVATION:g} on a {profile.name} slice if {_LOG_LINE} is {most:g} GiB or less"
        )
    return _Offer(f"{text}.", profile, f"{_SLICE_RESERVATION if profile else setting:g}")


def _with_unknown_weights(
    card: GpuModel, now: MigProfile | None, slice_for: _SliceFinder, reserved: float, kept: float
) -> str:
    """Tells the owner how to work out the setting, and how small the weights must be for a slice."""
    fixed = (_RUNTIME_MIB + kept * (reserved - _RUNTIME_MIB)) / 1024
    text = (
        f"The weights' size is unknown: read {_LOG_LINE}, add {math.ceil(fixed * 10) / 10:g} GiB, and divide "
        f"by {card.usable_mib(now) / 1024:.1f} for --gpu-memory-utilization here."
    )
    most_mib = max(map(card.usable_mib, _smaller(card, now)), default=0)
    profile = slice_for(most_mib * _SAME_MEMORY)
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
    program = context.workload.program
    given = [
        (name.replace("_", "-"), _expanded(value or "", program))
        for name, value in arguments_in(program.arguments)
    ]
    models = [value for name, value in given if name in _MODEL_FLAGS]
    positional = (value for name, value in given if name.startswith("argument"))
    models += (value for before, value in pairwise(positional) if before == "serve")
    main = models[0].rstrip("/").rpartition("/")[2] if len(set(models)) == 1 else ""
    if not _PARAMETERS.search(main):
        return None
    # A draft model is loaded beside the main one.
    names = " ".join((main, *(value for name, value in given if "speculative" in name)))
    billions = sum(int(experts or 1) * float(count) for experts, count in _PARAMETERS.findall(names))
    bits = 32 if _WIDE.search(" ".join(program.arguments)) else 16
    weights = billions * 1e9 * bits / 8 / 2**20 * _SPARE_WEIGHTS + _RUNTIME_MIB
    if not billions or weights >= reserved or _EXPERTS.search(names):
        return None
    return weights, f"{bits}-bit weights for the {billions:g} billion parameters in the model's name"


def _expanded(value: str, program: ContainerCommand) -> str:
    """Returns an argument's value in lower case, with those of the variables that it refers to."""
    return _VARIABLE.sub(lambda found: program.environment.get(found[1], ""), value).lower()


def _smaller(card: GpuModel, now: MigProfile | None) -> list[MigProfile]:
    return [profile for profile in card.profiles if card.card_share(profile) < card.card_share(now)]


def _slice_for(
    context: SizingContext, card: GpuModel, now: MigProfile | None, load: GpuLoad, memory_mib: float
) -> MigProfile | None:
    need = load.needs(context.policies)["performance"].model_copy(update={"memory_mib": memory_mib})
    return next(
        (each for each in slices_that_do(context, card, load, need) if each in _smaller(card, now)), None
    )
