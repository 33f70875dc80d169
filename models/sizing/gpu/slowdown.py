"""How much longer work takes on a slice or a fraction: one estimate, whatever the activity.

A smaller GPU stretches only the time in which a kernel runs. The top of the range is a bound on that time,
and is what `--max-slowdown` holds. The rest is fitted on the MISO measurements (Li et al., SoCC 2022);
`python -m benchmarks.slowdown` reproduces the constants, and tries the bound on light jobs.
"""

import re
from typing import NamedTuple

import numpy as np

from models.devices.catalog import GpuModel, MigProfile
from models.report import GpuNeed, Outcome, Slowdown
from models.samples.series import PLAIN_KIND
from models.sizes import ModelName
from models.sizing.context import SizingContext
from models.sizing.gpu.load import GpuLoad
from models.sizing.gpu.sleeping import is_model_server
from models.sizing.latency import would_break
from models.sizing.statistics import average, percentile, ranked
from models.sizing.timeline import card_of
from models.usage.buckets import Array

_ROOM = 0.5  # on a GPU that is busier than this, a request waits longer than it runs
_TRAINS = re.compile(
    r"\b(?:torchrun|deepspeed|accelerate launch|mpirun|(?:(?:pre)?train|fine_?tune)\w*\.(?:py|sh))\b"
)
_COUNTER_MARGIN = 1.5  # DRAM activity saturates below 100%, and a slice also has less cache


class Fit(NamedTuple):
    weight: float
    low: float  # added time, measured over fitted, at percentile 5


WITH_BANDWIDTH = Fit(0.929, 0.29)
WITHOUT_BANDWIDTH = Fit(0.404, 0.2)


class Part(NamedTuple):
    """A slice or a fraction, in shares of the whole card."""

    compute: float = 1
    bandwidth: float = 1
    by_turns: bool = False  # it gets all of the card for a part of the time, however small its kernels are

    @classmethod
    def of_slice(cls, card: GpuModel, profile: MigProfile | None) -> "Part":
        return cls(card.sm_share(profile), card.bandwidth_share(profile))

    @classmethod
    def of_fraction(cls, share: float) -> "Part":
        return cls(share, share, by_turns=True)

    @property
    def stretch(self) -> float:
        """How many times as long a kernel that fills the card takes here."""
        return 1 / min(self.compute, self.bandwidth)


def too_slow(context: SizingContext, model: ModelName, load: GpuLoad, part: Part, paid: float) -> str | None:
    """Says why a part of a card is too slow. `paid` is its share of the card's price.

    It is compared with the whole card, so that no workload steps down a little with each report. A limit on
    latency holds for both models.
    """
    if (factor := request_slowdown(context, _held_part(context), part)) and (
        broken := would_break(context, factor)
    ):
        return broken
    is_batch, allowed = context.workload.lifecycle == "batch", context.options.max_slowdown
    if is_batch and (expected := 1 + average(_likely_added(load, part))) * paid >= 1:
        return f"a run would take {expected:.1f} times as long, and so cost no less"
    if model == "cost" or (slower := _longest_time(context, load, part) - 1) <= allowed + 1e-9:
        return None
    return f"work could take {slower:.0%} longer, and {allowed:.0%} is allowed"


def _held_part(context: SizingContext) -> Part:
    """Returns today's slice. A fraction counts as the whole card, which it has while its neighbours rest."""
    held = context.workload.current.gpu
    card = card_of(context.timeline, context.options.catalog)[1] if held and held.profile else None
    return Part.of_slice(card, card.profile(held.profile)) if card and held else Part()


def outcome_of(context: SizingContext, load: GpuLoad, need: GpuNeed, now: Part, then: Part) -> Outcome:
    """Estimates what a move from one part of a card to another does to the work, and to each request."""
    before, after = _times(context, load, now), _times(context, load, then)
    least, likely, most = (round(new / old, 2) for old, new in zip(before, after, strict=True))
    slowdown = Slowdown(low=min(least, likely, most), expected=likely, high=max(least, likely, most))
    return Outcome(gpu_need=need, slowdown=slowdown, request_slowdown=request_slowdown(context, now, then))


def request_slowdown(context: SizingContext, now: Part, then: Part) -> float | None:
    """Returns up to how many times as long a service's request runs. None where it runs no longer."""
    factor = round(max(now.compute / then.compute, now.bandwidth / then.bandwidth), 1)
    return factor if factor > 1 and context.workload.lifecycle == "service" else None


def fitted_term(busy: Array, bandwidth: Array | None, part: Part) -> Array:
    """Returns what a fit's weight multiplies. It is in proportion to the time busy, as added time is."""
    return (busy if bandwidth is None else np.sqrt(busy * bandwidth)) * (part.stretch - 1)


def _times(context: SizingContext, load: GpuLoad, part: Part) -> tuple[float, float, float]:
    """Returns the least, the likely and the most time for the work, where the whole card takes 1."""
    likely, spare = _likely_added(load, part), _spare_time(context, load)
    low, expected = (1 + average(np.maximum(likely * share - spare, 0)) for share in (_fit(load).low, 1))
    return low, expected, _longest_time(context, load, part)


def _longest_time(context: SizingContext, load: GpuLoad, part: Part) -> float:
    """Bounds the time for the work, where the whole card takes 1."""
    added = _most_added(load, part)
    if context.workload.lifecycle == "batch":
        return 1 + load.in_worst_run(added)
    # Someone waits for a burst, so one that outgrows the part counts however low the mean is.
    bursts = load.bursts * (1 + added / load.time.busy)
    return average(np.maximum(1 + np.maximum(added - _spare_time(context, load), 0), bursts))


def _most_added(load: GpuLoad, part: Part) -> Array:
    """Bounds the time added to each bucket: every kernel fills the card, unless counters show otherwise.

    That takes SM activity. A bound fitted on DRAM activity alone failed on models left out of the fit.
    """
    busy, sms, bandwidth = load.time
    plain = busy * (part.stretch - 1)
    if part.by_turns:
        return plain
    by_counters = sms * (1 / part.compute - 1) + bandwidth * (1 / part.bandwidth - 1)
    return np.minimum(plain, by_counters * _COUNTER_MARGIN)


def _likely_added(load: GpuLoad, part: Part) -> Array:
    term = fitted_term(load.time.busy, load.time.bandwidth if load.bandwidth else None, part)
    return np.minimum(_fit(load).weight * term, _most_added(load, part))


def _fit(load: GpuLoad) -> Fit:
    return WITH_BANDWIDTH if load.bandwidth else WITHOUT_BANDWIDTH


def _spare_time(context: SizingContext, load: GpuLoad) -> Array | float:
    """Returns the share of each bucket that work can grow into without holding up the work after it.

    Only what waits for requests has any. The pauses of a job or a notebook are a part of its work.
    """
    workload, busy = context.workload, load.time.busy
    if (
        workload.lifecycle != "service"
        or workload.runs_notebook
        or _TRAINS.search(" ".join(workload.program.arguments))
    ):
        return 0
    kind, room = context.options.kinds.get(workload.key.kind), np.maximum(_ROOM - busy, 0)
    if (kind and kind.live_patch == "rolls") or is_model_server(context):
        return room
    if workload.key.kind != PLAIN_KIND:  # such as a bare pod or a Ray cluster, which may well be training
        return 0
    # A file does not say what it is, so only the pauses count that its bursts and its busiest periods fill.
    fullest = np.minimum(percentile(ranked(busy), 95), load.bursts)
    return np.minimum(room, np.maximum(1 - busy / fullest, 0))
