"""Which of an entry's alternatives `--accept` takes, and what they then ask for."""

from collections.abc import Collection
from typing import NamedTuple

from models.findings import FindingCode
from models.report import Alternative, FlagValue, Recommendation, ScaleToZero
from models.runtimes.parsing import WEIGHTS_ANNOTATION
from models.sizes import MODEL_NAMES, Size

ACCEPTABLE = ("lower-reservation", "fewer-gpus", "scale-to-zero")

# The findings that keep a GPU for the very reason that the alternative deals with, or that do not bear on it.
_ANSWERED = {
    "lower-reservation": {FindingCode.GPU_MEMORY_PREALLOCATED, FindingCode.GPU_IDLE},
    "fewer-gpus": {FindingCode.DISTRIBUTED, FindingCode.GPU_MEMORY_PREALLOCATED, FindingCode.UNKNOWN_GPU},
}


class Accepted(NamedTuple):
    entry: Recommendation  # with the accepted GPU in both models' sizes
    flag: FlagValue | None = None
    scale_to_zero: ScaleToZero | None = None
    notes: tuple[str, ...] = ()  # why an alternative of an accepted type is not taken


def take_alternatives(entry: Recommendation, types: Collection[str]) -> Accepted:
    """The entry's advice once its alternatives of these types are changes. Every command starts here."""
    taken = Accepted(entry)
    for option in entry.alternatives:
        if option.type not in types or option.type not in ACCEPTABLE:
            continue
        if reason := why_not_taken(entry, option):
            note = f"{option.type} is not taken for {entry.container}: {reason}."
            taken = taken._replace(notes=(*taken.notes, note))
        elif option.type == "scale-to-zero":
            taken = taken._replace(scale_to_zero=option.scale_to_zero)
        else:
            gpu = {"gpu": option.gpu or entry.current.gpu}
            sizes: dict[str, Size] = {
                model: entry.size(model).model_copy(update=gpu) for model in MODEL_NAMES
            }
            taken = taken._replace(entry=entry.model_copy(update=sizes), flag=option.flag)
    return taken


def why_not_taken(entry: Recommendation, option: Alternative) -> str | None:
    """None if `--accept` can make the alternative a change."""
    if option.type not in ACCEPTABLE:
        return "only a person can make this change"
    if entry.has(FindingCode.IGNORED):
        return "it is ignored"
    if option.type == "scale-to-zero":
        return None if option.scale_to_zero else "the report does not say what to set"
    keeping = (finding.code for finding in entry.findings if "gpu" in finding.keeps)
    if code := next((code for code in keeping if code not in _ANSWERED[option.type]), None):
        return f"its GPU is kept because of {code}"
    if option.type == "fewer-gpus":
        return None if option.gpu else "the report does not say how many"
    if option.flag is None:
        weights = "" if option.gpu else f"annotate the size of its weights as {WEIGHTS_ANNOTATION}, and "
        return f"the report has no value to set; {weights}make a new report"
    return None
