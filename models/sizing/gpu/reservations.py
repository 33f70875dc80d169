"""Frameworks that reserve a share of whatever GPU they get, so that its memory use says nothing of need."""

import math
import re
from functools import lru_cache
from typing import NamedTuple

from models.devices.catalog import GpuModel, MigProfile
from models.findings import FindingCode
from models.report import Alternative, GpuNeed
from models.sizes import Gpu
from models.sizing.context import SizingContext
from models.sizing.gpu.hardware import request_for
from models.sizing.gpu.slices import shortfall
from models.sizing.statistics import known, percentile, ranked
from models.usage.buckets import Metric


class _Framework(NamedTuple):
    name: str
    pattern: re.Pattern[str]
    remedy: str
    always: bool = True  # else the program can turn it off in code, and the memory in use must show it


def _words(alternatives: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])(?:{alternatives})(?![a-z])")


_LOAD_TEST = "To find the real need, lower {} under a load test."
_VLLM = _Framework(
    "vLLM",
    _words("vllm|gpu[-_]memory[-_]utilization|huggingfaceserver"),
    "Scrape its metrics for KV-cache advice, or lower --gpu-memory-utilization under a load test.",
)
_FRAMEWORKS = (
    _VLLM,
    _Framework("SGLang", _words("sglang|mem-fraction-static"), _LOAD_TEST.format("--mem-fraction-static")),
    _Framework(
        "TGI",
        _words("tgis?|text-generation-(?:inference|launcher)|cuda-memory-fraction"),
        _LOAD_TEST.format("--cuda-memory-fraction"),
    ),
    _Framework(
        "JAX",
        _words("jax|maxtext|xla_python_client_mem_fraction"),
        "Run it once with XLA_PYTHON_CLIENT_PREALLOCATE=false, then measure again.",
        always=False,
    ),
    _Framework(
        "TensorFlow",
        _words("tensorflow|tfjob|tf-?serving|keras"),
        "Run it once with TF_FORCE_GPU_ALLOW_GROWTH=true, then measure again.",
        always=False,
    ),
)
_TURNED_OFF = {
    "JAX": (
        ("XLA_PYTHON_CLIENT_PREALLOCATE", ("false", "0")),
        ("XLA_PYTHON_CLIENT_ALLOCATOR", ("platform",)),
    ),
    "TensorFlow": (("TF_FORCE_GPU_ALLOW_GROWTH", ("true",)),),
}
_RESERVING = 0.7  # of the device; the least that either takes by default is JAX's 75%
_DEFAULT_SHARES = ((0.73, 0.78), (0.85, 1.0))  # JAX; the model servers and TensorFlow
_FLAT = 0.98
_BUSY = 0.7  # a training job at this activity fills its card for good reason

_KV_HEADROOM = 2.0  # a full cache preempts requests, and traffic is burstier than a scrape shows
_SLICE_RESERVATION = 0.9  # vLLM's default, which leaves room for what it does not count
_SAME_MEMORY = 0.95  # profiles of one nominal size differ a little in what is usable
_RUNTIME_MIB = 2048  # activations and CUDA graphs
_LOG_LINE = '"Model loading took" in its start-up log'
_EXPERTS = _words(r"moe|\d+b-\d+e")  # such a name may count only the parameters that one token uses
_WIDE = re.compile(r"--dtype[= ]float(?:32)?(?!\w)")
_PARAMETERS = re.compile(r"(?<![a-z0-9.])(?:(\d{1,2})x)?(\d{1,3}(?:\.\d{1,2})?)b(?![a-z0-9])")


def find_reservation(context: SizingContext, card: GpuModel | None, held: Gpu, need: GpuNeed | None) -> None:
    """`need` is the performance model's, where there is enough activity to have one."""
    peak = context.history("gpu memory").peak(Metric.GPU_MEMORY_PEAK)
    if peak is None:
        return
    share = peak / card.usable_mib(card.profile(held.profile)) if card else None
    taken = f"{peak:,.0f} MiB" + (f" ({share:.0%} of the GPU)" if share else "")
    if framework := _framework(context, share if held.share is None else None):
        offer = card and need and framework is _VLLM and _lower_reservation(context, card, held, need, peak)
        cause = f"{framework.name} reserves GPU memory at start, so its {taken} is a setting, not a need."
        remedy = offer.message if offer else framework.remedy
        context.alternatives += [offer] if offer else []
    elif share and _looks_reserved(context, held, share):
        cause = f"GPU memory stays at {taken} whatever the load, as when a framework reserves it at start."
        remedy = "If it runs vLLM, TensorFlow or JAX, lower or turn off the reservation and measure again."
    else:
        return
    context.add_finding(FindingCode.GPU_MEMORY_PREALLOCATED, f"{cause} {remedy}", "gpu")


def _framework(context: SizingContext, share: float | None) -> _Framework | None:
    if context.timeline.peak(Metric.KV_CACHE_PEAK) is not None:
        return _VLLM
    program, environment = context.workload.program, context.workload.program.environment
    named = environment.keys() & {"XLA_PYTHON_CLIENT_MEM_FRACTION"}
    text = " ".join((context.workload.key.kind, program.image, *program.arguments, *named)).lower()
    for framework in _named_in(text):
        switches = _TURNED_OFF.get(framework.name, ())
        if any(environment.get(name, "").lower() in values for name, values in switches):
            continue
        by_share = framework.name == "JAX" and "XLA_PYTHON_CLIENT_MEM_FRACTION" in environment
        if framework.always or by_share or share is None or share >= _RESERVING:
            return framework
    return None


@lru_cache(maxsize=1)  # each term asks again, and a command line can be long
def _named_in(text: str) -> tuple[_Framework, ...]:
    return tuple(framework for framework in _FRAMEWORKS if framework.pattern.search(text))


def _looks_reserved(context: SizingContext, held: Gpu, share: float) -> bool:
    """Only on a whole card: a slice that was chosen to fit is meant to be nearly full."""
    if held.profile or held.share or not any(low <= share <= high for low, high in _DEFAULT_SHARES):
        return False
    environment = context.workload.program.environment
    if any(name in environment for switches in _TURNED_OFF.values() for name, _ in switches):
        return False
    busy = known(context.history("gpu").busy)
    memory = ranked(context.history("gpu memory").gpu.get(Metric.GPU_MEMORY_PEAK))
    return bool(len(busy) and busy.mean() < _BUSY and percentile(memory, 10) >= memory[-1] * _FLAT)


def _lower_reservation(
    context: SizingContext, card: GpuModel, held: Gpu, need: GpuNeed, reserved: float
) -> Alternative | None:
    """A reservation is the weights and a cache; only the cache's unused part can go."""
    timeline = context.history("gpu memory")
    used = timeline.peak(Metric.KV_CACHE_PEAK)
    if used is None or held.count > 1 or held.share or context.has(FindingCode.DISTRIBUTED):
        return None
    kept = max(used * _KV_HEADROOM, 0.05)
    if kept > 0.9 or (used > 0.25 and timeline.peak(Metric.QUEUE_PEAK)):
        return None
    now, named = card.profile(held.profile), _named_weights(context, reserved)
    if named is None:
        profile, text = None, _with_unknown_weights(card, now, need, reserved, kept)
    else:
        weights, basis = named
        wanted = weights + kept * (reserved - weights)
        if wanted > reserved * 0.9:
            return None
        setting = math.ceil(wanted / card.usable_mib(now) * 20) / 20
        profile = _slice_for(card, now, need.model_copy(update={"memory_mib": wanted / _SLICE_RESERVATION}))
        text = f"With {basis}, about {wanted:,.0f} MiB would do: --gpu-memory-utilization {setting:g} here"
        if profile:
            most = _most_weights_gib(card, profile, reserved, kept)
            text += f", or {_SLICE_RESERVATION:g} on a {profile.name} slice"
            text += f" if {_LOG_LINE} is {most:g} GiB or less"
        text += "."
    caution = "Load-test it first; the cache must still hold one request of --max-model-len."
    return Alternative(
        type="lower-reservation",
        message=f"Its KV cache peaked at {used:.0%}. {text} {caution}",
        gpu=request_for(context, card, profile) if profile else None,
    )


def _with_unknown_weights(
    card: GpuModel, now: MigProfile | None, need: GpuNeed, reserved: float, kept: float
) -> str:
    """No size is guessed: the sum to do, and the largest slice with the condition on which it holds."""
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


def _named_weights(context: SizingContext, reserved: float) -> tuple[float, str] | None:
    """No metric has the size of the weights, but a model's name often has its parameter count."""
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
