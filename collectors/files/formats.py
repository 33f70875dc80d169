"""The three formats as data: how each is recognised, and what each of its columns means."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from models.quantities import MIB
from models.samples.series import Signal


@dataclass(frozen=True)
class Quantity:
    """`units` gives the size of each unit in those of the signal. Anything above `most` is impossible."""

    units: Mapping[str, float]
    most: float
    full: float | None = None  # a reading between this and `most` counts as this


def _memory_units(per: int) -> dict[str, float]:
    units = dict.fromkeys(("b", "byte", "bytes"), 1.0)
    for power, letter in enumerate("kmgt", start=1):
        units |= {f"{letter}ib": 1024**power, f"{letter}i": 1024**power, f"{letter}b": 1000**power}
    return {unit: size / per for unit, size in units.items()}


# The bounds are far above any machine or card: they catch error codes, not large workloads.
_CORES = Quantity({"cores": 1, "core": 1, "cpu": 1, "m": 1e-3, "millicores": 1e-3, "n": 1e-9}, 4096)
_BYTES = Quantity(_memory_units(1), 64 * 1024**4)
_GPU_MIB = Quantity(_memory_units(MIB), 512 * 1024)
_SHARE = Quantity({"%": 0.01, "percent": 0.01, "pct": 0.01}, 1.5, full=1)  # as for DCGM: saturated, not junk


@dataclass(frozen=True)
class Measure:
    signal: Signal
    quantity: Quantity
    unit: str  # of a cell that names none


@dataclass(frozen=True)
class FileFormat:
    name: Literal["plain", "nvidia-smi", "cost-operator"]
    time: str
    labels: Mapping[str, str]  # what each column of names tells
    measures: Mapping[str, Measure]
    required: tuple[str, ...] = ()
    step_seconds: float | None = None


PLAIN = FileFormat(
    "plain",
    "timestamp",
    {name: name for name in ("workload", "namespace", "kind", "container", "pod", "gpu", "gpu_model")},
    {
        "cpu_cores": Measure(Signal.CPU, _CORES, "cores"),
        "memory_mib": Measure(Signal.MEMORY, _BYTES, "mib"),
        "memory_bytes": Measure(Signal.MEMORY, _BYTES, "b"),
        "gpu_util_percent": Measure(Signal.GPU, _SHARE, "%"),
        "gpu_memory_mib": Measure(Signal.GPU_MEMORY, _GPU_MIB, "mib"),
        "gpu_memory_bytes": Measure(Signal.GPU_MEMORY, _GPU_MIB, "b"),
    },
    required=("workload",),
)
# Other spellings of the plain format's columns, normalized. Those of a measure must end in a unit.
_PLAIN_LABELS = {
    "gpu": r"(gpu|device|card)(index|idx|id|uuid)",  # not `gpu_num`, which is often a count
    "pod": r"pod(name|id)|replica",
    "container": r"containername",
    "namespace": r"namespacename",
}
_PLAIN_MEASURES = {
    "cpu_cores": r"cpu(?:usage|used)?",
    "memory_mib": r"(?:memory|mem|ram)(?:usage)?",  # not `used`, which is nvidia-smi's word for the GPU's
    "gpu_util_percent": r"gpu(?:utili[sz]ation|util|usage)",
    "gpu_memory_mib": r"(?:gpumemory|gpumem|vram)(?:usage|used)?",
}
NVIDIA_SMI = FileFormat(
    "nvidia-smi",
    "timestamp",
    {"index": "gpu", "hostname": "node", "mig.mode.current": "mig"}
    | {"name": "gpu_model", "uuid": "uuid", "pci.bus_id": "bus", "serial": "serial"}
    | {"gpu_name": "gpu_model", "gpu_uuid": "uuid", "gpu_bus_id": "bus", "gpu_serial": "serial"},
    {
        "utilization.gpu": Measure(Signal.GPU, _SHARE, "%"),
        "utilization.memory": Measure(Signal.GPU_BANDWIDTH, _SHARE, "%"),
        "memory.used": Measure(Signal.GPU_MEMORY, _GPU_MIB, "mib"),
    },
)
COST_OPERATOR = FileFormat(
    "cost-operator",
    "interval_end",
    {
        name: name
        for name in ("namespace", "workload", "workload_type", "owner_name", "owner_kind", "pod", "node")
    }
    | {"container_name": "container", "gpu_uuid": "gpu"}
    | {"accelerator_model_name": "gpu_model", "accelerator_profile_name": "profile"},
    {
        "cpu_usage_container_avg": Measure(Signal.CPU, _CORES, "cores"),
        "cpu_usage_container_max": Measure(Signal.CPU_HIGH, _CORES, "cores"),
        "cpu_throttle_container_avg": Measure(Signal.THROTTLED, _CORES, "cores"),
        "cpu_throttle_container_max": Measure(Signal.THROTTLED_HIGH, _CORES, "cores"),
        "cpu_request_container_avg": Measure(Signal.CPU_REQUEST, _CORES, "cores"),
        "cpu_limit_container_avg": Measure(Signal.CPU_LIMIT, _CORES, "cores"),
        "memory_usage_container_avg": Measure(Signal.MEMORY, _BYTES, "b"),
        "memory_usage_container_max": Measure(Signal.MEMORY, _BYTES, "b"),
        "memory_usage_container_min": Measure(Signal.MEMORY_LOW, _BYTES, "b"),
        "memory_rss_usage_container_max": Measure(Signal.RSS, _BYTES, "b"),
        "memory_rss_usage_container_min": Measure(Signal.RSS_LOW, _BYTES, "b"),
        "memory_request_container_avg": Measure(Signal.MEMORY_REQUEST, _BYTES, "b"),
        "memory_limit_container_avg": Measure(Signal.MEMORY_LIMIT, _BYTES, "b"),
        "accelerator_core_usage_percentage_avg": Measure(Signal.GPU, _SHARE, "%"),
        "accelerator_core_usage_percentage_max": Measure(Signal.GPU_HIGH, _SHARE, "%"),
        "accelerator_memory_copy_percentage_max": Measure(Signal.GPU_BANDWIDTH, _SHARE, "%"),
        "accelerator_frame_buffer_usage_max": Measure(Signal.GPU_MEMORY, _GPU_MIB, "mib"),
    },
    required=("container_name",),
    step_seconds=900,
)
FORMATS = (COST_OPERATOR, PLAIN, NVIDIA_SMI)


@dataclass(frozen=True)
class Column:
    position: int
    name: str  # the format's spelling
    unit: str = ""  # as in `memory.used [MiB]`


@dataclass(frozen=True)
class Header:
    format: FileFormat
    width: int
    columns: tuple[Column, ...]  # those that the format reads
    unread: tuple[str, ...] = ()  # the plain format's others; the tools' own formats have many of no use

    @property
    def missing(self) -> list[str]:
        names = {column.name for column in self.columns}
        return [name for name in (self.format.time, *self.format.required) if name not in names]

    @property
    def time(self) -> Column:
        return next(column for column in self.columns if column.name == self.format.time)


def normalized(name: str) -> str:
    """Spells a column's name so that `CPU cores`, `cpuCores` and `cpu_cores` are equal."""
    return re.sub(r"[^a-z0-9]", "", name.lower().replace("%", "percent"))


_NAMES = {
    file_format.name: {
        normalized(name): name for name in (file_format.time, *file_format.labels, *file_format.measures)
    }
    for file_format in FORMATS
}


def header_of(cells: Sequence[str]) -> Header | None:
    """Finds the format of a row of names, if one of them is a measure. It may still lack a column."""
    for file_format in FORMATS:
        found = (_column(position, cell, _NAMES[file_format.name]) for position, cell in enumerate(cells))
        columns = tuple(column for column in found if column)
        if any(column.name in file_format.measures for column in columns):
            return _plain_header(cells) if file_format is PLAIN else Header(file_format, len(cells), columns)
    return _plain_header(cells) if "workload" in map(normalized, cells) else None


def _plain_header(cells: Sequence[str]) -> Header | None:
    """Reads a plain header. Another spelling counts only where no column has that meaning yet."""
    found = [_column(position, cell, _NAMES[PLAIN.name]) for position, cell in enumerate(cells)]
    names = {column.name for column in found if column}
    for position, cell in enumerate(cells):
        if not found[position] and (other := _alias(position, normalized(cell))) and other.name not in names:
            found[position] = other
            names.add(other.name)
    if names.isdisjoint(PLAIN.measures):
        return None
    unread = (cell.strip() for cell, column in zip(cells, found, strict=True) if not column)
    return Header(PLAIN, len(cells), tuple(filter(None, found)), tuple(filter(None, unread)))


def _alias(position: int, name_key: str) -> Column | None:
    for name, pattern in _PLAIN_LABELS.items():
        if re.fullmatch(pattern, name_key):
            return Column(position, name)
    for name, pattern in _PLAIN_MEASURES.items():
        if found := re.fullmatch(f"{pattern}({'|'.join(PLAIN.measures[name].quantity.units)})", name_key):
            return Column(position, name, found[1])
    return None


def _column(position: int, cell: str, names: Mapping[str, str]) -> Column | None:
    if name := names.get(normalized(cell)):
        return Column(position, name)
    bare, *unit = re.split(r"[\[\]()]", cell)
    name = names.get(normalized(bare))
    return Column(position, name, "".join(unit[0].lower().split())) if name and unit else None
