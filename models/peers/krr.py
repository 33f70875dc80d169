"""The `simple` strategy of Robusta's KRR 1.29, with its default settings. It has no rule for GPUs."""

import math
from collections.abc import Sequence

import numpy as np

from models.quantities import MIB
from models.samples.series import Signal, Trace, containers, pooled
from models.sizes import Size

_CPU_PERCENTILE, _LEAST_CORES = 95, 0.01
_MEMORY_MARGIN, _LEAST_MIB = 1.15, 100


def size_of(traces: Sequence[Trace], current: Size) -> Size:
    """Sizes CPU at the highest of the pods' own p95, with no limit, and memory at the peak plus 15%."""
    changes: dict[str, object] = {}
    by_pod = (pooled([trace.samples], Signal.CPU)[2] for trace in traces)
    if levels := [float(np.percentile(cores, _CPU_PERCENTILE)) for cores in by_pod if len(cores)]:
        cores = math.ceil(round(max(*levels, _LEAST_CORES) * 1000, 6)) / 1000
        changes |= {"cpu_request_cores": cores, "cpu_limit_cores": None}
    if len(memory := pooled(containers(traces), Signal.MEMORY)[2]):
        mib = max(math.ceil(round(memory.max() * _MEMORY_MARGIN / MIB, 6)), _LEAST_MIB)
        changes |= {"memory_request_bytes": mib * MIB, "memory_limit_bytes": mib * MIB}
    return current.model_copy(update=changes)
