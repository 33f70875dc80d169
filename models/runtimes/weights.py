"""The annotation by which an owner states the size of a model's weights, which no metric gives."""

import re
from collections.abc import Iterable

from models.quantities import MIB
from models.values import Json, dig

WEIGHTS_ANNOTATION = "gpu-rightsizer/model-weights"

_SIZE = re.compile(r"(\d{1,7}(?:\.\d{1,9})?) ?([MGT])(i?)B?", re.IGNORECASE | re.ASCII)


def stated_weights(documents: Iterable[Json | None]) -> str | None:
    """Returns the annotation's text from the first of the documents that has it."""
    texts = (dig(document, "metadata", "annotations", WEIGHTS_ANNOTATION) for document in documents)
    return next((str(text) for text in texts if text is not None), None)


def weights_mib(text: str) -> float | None:
    """Reads `15Gi`, or `14.99 GiB` as vLLM logs it. None for zero, and for a number without a unit.

    vLLM long wrote GB for GiB, so both are read as GiB, which is the larger and safer reading.
    """
    match = _SIZE.fullmatch(text.strip())
    return match and (float(match[1]) * 1024.0 ** ("MGT".index(match[2].upper()) + 2) / MIB or None)
