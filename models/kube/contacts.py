"""Who is responsible for a workload, by its annotations and labels."""

from collections.abc import Iterable, Sequence

from models.values import Json, dig

OWNER_KEYS = (
    "gpu-rightsizer/owner",
    "opendatahub.io/username",
    "hub.jupyter.org/username",
    "owner",  # Kubeflow puts it on a profile's namespace
    "openshift.io/requester",
)
_LONGEST = 254  # as long as an e-mail address can be


def owner_of(documents: Iterable[Json | None], keys: Sequence[str] = ()) -> str | None:
    """From the first document that names one, so give the nearest first and the namespace last."""
    for document in documents:
        for key in keys or OWNER_KEYS:
            for section in ("annotations", "labels"):
                value = dig(document, "metadata", section, key)
                if isinstance(value, str) and value.strip():
                    return value.strip()[:_LONGEST]
    return None
