"""One workload in, one entry of the report out."""

import math

from models.options import Options
from models.quantities import MIB
from models.report import Recommendation, TermSizes
from models.sizes import Gpu, Size, mig_resource
from models.sizing.entries import describe
from models.sizing.timeline import card_of, timeline_of
from models.snapshot import Snapshot
from models.workloads import Workload


def size_workload(workload: Workload, snapshot: Snapshot, options: Options) -> Recommendation:
    timeline = timeline_of(workload, snapshot.window)
    entry = describe(workload, timeline, snapshot, options)
    seen, size = entry.observed, workload.current.model_dump()
    if seen.running_hours < 1 or workload.ignored:
        return entry
    if seen.cpu_peak_cores is not None:
        size["cpu_request_cores"] = max(math.ceil(seen.cpu_peak_cores * 110), 1) / 100
    if seen.memory_peak_bytes is not None:
        memory = math.ceil(seen.memory_peak_bytes * 1.15 / MIB + 1) * MIB
        size |= {"memory_request_bytes": memory, "memory_limit_bytes": memory}
    card, held = card_of(timeline, options.catalog)[1], workload.current.gpu
    if card and held and held.count == 1 and seen.gpu_peak_share and seen.gpu_memory_peak_mib:
        share = seen.gpu_peak_share * card.sm_share(card.profile(held.profile)) * 1.15
        for profile in card.profiles[:-1]:
            if profile.usable_mib >= seen.gpu_memory_peak_mib * 1.1 and card.sm_share(profile) >= share:
                size["gpu"] = Gpu(resource=mig_resource(profile.name), count=1, profile=profile.name)
                break
    advised = Size.model_validate(size)
    terms = {"short": TermSizes(cost=advised, performance=advised)}
    return entry.model_copy(update={"cost": advised, "performance": advised, "terms": terms})
