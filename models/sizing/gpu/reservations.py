"""Frameworks that reserve a share of whatever GPU they get, so that its memory use says nothing of need."""

import math
import re
from functools import lru_cache
from typing import NamedTuple

from models.gpus import MigProfile
from models.report import Alternative, GpuNeed
from models.sizes import Gpu
from models.sizing.case import Case
from models.sizing.gpu.hardware import Fleet, request_for
from models.sizing.gpu.slices import shortfall
from models.sizing.statistics import known, percentile, ranked
from models.usage import Metric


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
_RUNTIME_MIB = 2048  # activations and CUDA graphs
_PARAMETERS = re.compile(r"(?<![a-z0-9.])(?:(\d{1,2})x)?(\d{1,3}(?:\.\d{1,2})?)b(?![a-z0-9])")


def find_reservation(case: Case, fleet: Fleet | None, held: Gpu, need: GpuNeed | None) -> None:
    """`need` is the performance model's, where there is enough activity to have one."""
    peak = case.history("gpu memory").peak(Metric.GPU_MEMORY_PEAK)
    if peak is None:
        return
    share = peak / fleet.usable_mib(fleet.card.profile(held.profile)) if fleet else None
    taken = f"{peak:,.0f} MiB" + (f" ({share:.0%} of the GPU)" if share else "")
    if framework := _framework(case, share if held.share is None else None):
        offer = fleet and need and framework is _VLLM and _lower_reservation(case, fleet, held, need, peak)
        cause = f"{framework.name} reserves GPU memory at start, so its {taken} is a setting, not a need."
        remedy = offer.message if offer else framework.remedy
        case.alternatives += [offer] if offer else []
    elif share and _looks_reserved(case, held, share):
        cause = f"GPU memory stays at {taken} whatever the load, as when a framework reserves it at start."
        remedy = "If it runs vLLM, TensorFlow or JAX, lower or turn off the reservation and measure again."
    else:
        return
    case.find("gpu-memory-preallocated", f"{cause} {remedy}", ("gpu",))


def _framework(case: Case, share: float | None) -> _Framework | None:
    if case.timeline.peak(Metric.KV_CACHE_PEAK) is not None:
        return _VLLM
    text, environment = _program_text(case), case.workload.program.environment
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


def _program_text(case: Case) -> str:
    program = case.workload.program
    named = [name for name in program.environment if name == "XLA_PYTHON_CLIENT_MEM_FRACTION"]
    return " ".join((case.workload.key.kind, program.image, *program.arguments, *named)).lower()


def _looks_reserved(case: Case, held: Gpu, share: float) -> bool:
    """Only on a whole card: a slice that was chosen to fit is meant to be nearly full."""
    if held.profile or held.share or not any(low <= share <= high for low, high in _DEFAULT_SHARES):
        return False
    environment = case.workload.program.environment
    if any(name in environment for switches in _TURNED_OFF.values() for name, _ in switches):
        return False
    busy = known(case.history("gpu").busy)
    memory = ranked(case.history("gpu memory").gpu.get(Metric.GPU_MEMORY_PEAK))
    return bool(len(busy) and busy.mean() < _BUSY and percentile(memory, 10) >= memory[-1] * _FLAT)


def _lower_reservation(
    case: Case, fleet: Fleet, held: Gpu, need: GpuNeed, reserved: float
) -> Alternative | None:
    """A reservation is the weights and a cache; only the cache's unused part can go."""
    timeline = case.history("gpu memory")
    used = timeline.peak(Metric.KV_CACHE_PEAK)
    if used is None or held.count > 1 or held.share or case.has("distributed"):
        return None
    kept = max(used * _KV_HEADROOM, 0.05)
    seen = f"Its KV cache peaked at {used:.0%}"
    weights, basis = _weights_mib(case, reserved)
    wanted = weights + kept * (reserved - weights)
    if wanted > reserved * 0.9 or (used > 0.25 and timeline.peak(Metric.QUEUE_PEAK)):
        return None
    now = fleet.card.profile(held.profile)
    setting = math.ceil(wanted / fleet.usable_mib(now) * 20) / 20
    text = (
        f"{seen}. With {basis}, about {wanted:,.0f} MiB would do: --gpu-memory-utilization {setting:g} here"
    )
    profile = _slice_for(fleet, now, need.model_copy(update={"memory_mib": wanted / _SLICE_RESERVATION}))
    text += f", or {_SLICE_RESERVATION:g} on a {profile.name} slice." if profile else "."
    text += " Load-test it first; the cache must still hold one request of --max-model-len."
    gpu = request_for(case, fleet, profile) if profile else None
    return Alternative(type="lower-reservation", message=text, gpu=gpu)


def _weights_mib(case: Case, reserved: float) -> tuple[float, str]:
    """No metric has the size of the weights, but a model's name usually has its parameter count."""
    if found := _PARAMETERS.search(
        f"{' '.join(case.workload.program.arguments)} {case.workload.key.name}".lower()
    ):
        billions = int(found[1] or 1) * float(found[2])
        weights = billions * 2e9 / 2**20 + _RUNTIME_MIB
        if weights < reserved:
            return weights, f"16-bit weights for the {billions:g} billion parameters in the model's name"
    weights = reserved / 3
    return weights, f"weights assumed to be {weights:,.0f} MiB (its start-up log has the real figure)"


def _slice_for(fleet: Fleet, now: MigProfile | None, need: GpuNeed) -> MigProfile | None:
    smaller = (
        each for each in fleet.card.profiles if fleet.card.card_share(each) < fleet.card.card_share(now)
    )
    return next((profile for profile in smaller if not shortfall(fleet, profile, need)), None)
