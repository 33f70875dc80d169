"""The configuration file that NVIDIA's MIG manager reads."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence

from models.plan import Card

_ALL_DISABLED = "    - devices: all\n      mig-enabled: false\n"


def describe_cards(cards: Sequence[Card], strategy: str | None) -> tuple[str, str]:
    """Returns the name and the text of one node's layout.

    The manager acts only when a node's label changes, so the name is a digest of the text.
    """
    indexes = defaultdict(list)
    for card in cards:
        indexes[json.dumps(card.profiles, sort_keys=True)].append(card.index)
    text = ""
    for profiles, devices in indexes.items():
        text += f"    - devices: {'all' if strategy == 'single' else devices}\n"
        if profiles == "{}":
            text += "      mig-enabled: false\n"
        else:
            text += f"      mig-enabled: true\n      mig-devices: {profiles}\n"
    return f"rightsizer-{hashlib.sha256(text.encode()).hexdigest()[:10]}", text


def config_file(layouts: Iterable[tuple[str, str]]) -> str:
    """Writes the file. It always has `all-disabled`, the label that the operator gives a new node."""
    entries = {"all-disabled": _ALL_DISABLED, **dict(layouts)}
    return "version: v1\nmig-configs:\n" + "".join(f"  {name}:\n{text}" for name, text in entries.items())
