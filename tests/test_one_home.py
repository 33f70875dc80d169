"""Names that belong to one package appear in no other."""

import ast
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SOURCES = [
    path
    for top in ("collectors", "dashboards", "models", "recommender")
    for path in (ROOT / top).rglob("*.py")
]


def names_in(path):
    """The strings in the code that are one word. Messages and docstrings may mention anything."""
    constants = (
        node.value for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Constant)
    )
    return [text for text in constants if isinstance(text, str) and " " not in text]


def test_only_the_devices_package_spells_nvidias_resources_and_labels():
    spelling = {
        path.relative_to(ROOT).parent.as_posix()
        for path in SOURCES
        if any("nvidia.com" in name or "nvidia_com" in name for name in names_in(path))
    }
    assert spelling - {"collectors/demo"} == {"models/devices"}  # the demo plays a cluster's nodes
