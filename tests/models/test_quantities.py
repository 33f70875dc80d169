"""Kubernetes quantities, and sizes read from and written to a container's resources."""

from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kubernetes.utils import parse_quantity as library_quantity

from models.devices.requests import read_size, resource_changes
from models.quantities import format_bytes, format_cores, parse_bytes, parse_cores, parse_quantity
from models.sizes import Gpu, Size

NUMBERS = st.from_regex(r"[0-9]{1,6}(\.[0-9]{1,3})?", fullmatch=True)
SUFFIXES = st.sampled_from(["", "n", "u", "m", "k", "M", "G", "T", "Ki", "Mi", "Gi", "Ti", "e3", "E2"])


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("780Mi", 817889280),
        ("300m", "0.3"),
        ("129e6", 129000000),
        ("1500M", 1500000000),
        ("1.5Gi", 1610612736),
        ("123456n", "0.000123456"),
        (2, 2),
    ],
)
def test_known_quantities(text, value):
    assert parse_quantity(text) == Decimal(value)


@pytest.mark.parametrize(
    "text", ["", "NaN", "Infinity", "-1", "1_000", "1K", "1e3Mi", "1 Gi", "\u0661", None, "9" * 99]
)
def test_what_is_not_a_quantity_is_refused(text):
    with pytest.raises(ValueError, match="not a Kubernetes quantity"):
        parse_quantity(text)


@given(NUMBERS, SUFFIXES)
def test_it_agrees_with_the_client_library(number, suffix):
    assert float(parse_quantity(number + suffix)) == pytest.approx(float(library_quantity(number + suffix)))


@given(st.integers(0, 2**50), st.integers(0, 10**6))
def test_written_quantities_read_back(size_bytes, millicores):
    assert parse_bytes(format_bytes(size_bytes)) == size_bytes
    assert parse_cores(format_cores(millicores / 1000)) == millicores / 1000


GPUS = st.sampled_from(
    [
        Gpu(resource="nvidia.com/gpu", count=2),
        Gpu(resource="nvidia.com/mig-1g.5gb", count=1, profile="1g.5gb"),
    ]
)
CORES, BYTES = st.none() | st.integers(1, 9000).map(lambda n: n / 1000), st.none() | st.integers(1, 2**40)
SIZES = st.builds(
    Size,
    cpu_request_cores=CORES,
    cpu_limit_cores=CORES,
    memory_request_bytes=BYTES,
    memory_limit_bytes=BYTES,
    gpu=GPUS,
)


@given(SIZES, SIZES)
def test_changes_lead_from_any_size_to_any_other_and_then_stop(first, second):
    resources = {}
    for wanted in (first, second):
        for section, keys in resource_changes(resources, wanted).items():
            changed = resources.get(section, {}) | keys
            resources[section] = {key: value for key, value in changed.items() if value is not None}
        assert read_size(resources) == wanted
        assert resource_changes(resources, wanted) == {}
