"""How durations and lists are put in findings and steps."""

from collections.abc import Sequence



def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.0f} s"
    if seconds < 3600:
        return f"{seconds // 60:.0f} min"
    hours = seconds / 3600
    return f"{round(hours, 1):g} h" if hours < 48 else f"{round(hours / 24, 1):g} days"


def resource_name(resource: str) -> str:
    """Spells `cpu`, `gpu`, `memory` or `gpu memory` as it stands in a sentence."""
    return resource.replace("cpu", "CPU").replace("gpu", "GPU")


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'' if round(count) == 1 else 's'}"


def listed(items: Sequence[str], most: int = 8) -> str:
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest
