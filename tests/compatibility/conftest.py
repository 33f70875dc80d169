from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def released():
    """The folder of what release bc62479 offered and wrote. `record.py` made it."""
    return Path(__file__).parent / "bc62479"
