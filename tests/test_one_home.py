"""No module can get round the import contract on `models.devices.nvidia` by spelling its names itself.

That contract, in pyproject.toml, lists the packages that may depend on NVIDIA. `lint-imports` checks it.
"""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ("collectors", "dashboards", "models", "recommender")
VENDOR_DOMAIN = re.compile(r"nvidia[._]com")


def vendor_names_in(source):
    """Returns the one-word strings that hold NVIDIA's domain. Messages and comments may mention it."""
    if not VENDOR_DOMAIN.search(source):
        return []
    constants = (node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant))
    words = (text for text in constants if isinstance(text, str) and " " not in text)
    return [word for word in words if VENDOR_DOMAIN.search(word)]


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ('limits["nvidia.com/gpu"]', ["nvidia.com/gpu"]),
        ('f"nvidia_com_mig_{profile}"', ["nvidia_com_mig_"]),
        ('print("Ask for nvidia.com/gpu.")  # nvidia.com/gpu', []),
    ],
)
def test_a_name_in_code_is_found_and_one_in_a_sentence_is_not(source, names):
    assert vendor_names_in(source) == names


def test_only_the_devices_package_spells_nvidias_resources_and_labels():
    sources = (path for package in PACKAGES for path in (ROOT / package).rglob("*.py"))
    spelling = {
        path.relative_to(ROOT).parent.as_posix() for path in sources if vendor_names_in(path.read_text())
    }
    assert spelling - {"collectors/demo"} == {"models/devices"}  # the demo plays a cluster's nodes
