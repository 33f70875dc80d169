"""How far a server has caught up. Remote writes and replicas run late, so the clock alone cannot tell."""

from collections.abc import Iterable

import numpy as np

from models.usage.buckets import BUCKET_SECONDS, HOUR_SECONDS, bucket_of
from models.usage.history import Track

# The newest bucket with samples may be unfinished. So may the one before, since a query carries a sample
# forward by five minutes.
PROVISIONAL_BUCKETS = 2
# A judgement. After this long a GPU's silence is taken for a broken exporter, and is not asked about again.
GPU_LAG_BUCKETS = 6 * HOUR_SECONDS // BUCKET_SECONDS


def last_final_bucket(tracks: Iterable[Track], now: float) -> int:
    """The last bucket that late samples can no longer change, judged by the newest samples in the tracks.

    Empty trailing time is never final. GPU metrics may come by a slower way than the containers' own, so
    a pod that still runs while its GPUs have recently gone silent holds the result back too.
    """
    containers: dict[str, int] = {}  # by pod, the newest bucket with a value
    gpus: dict[str, int] = {}
    for track in tracks:
        filled = np.flatnonzero(~np.isnan(list(track.usage.series.values())).all(axis=0))
        if len(filled):
            newest = gpus if track.device else containers
            newest[track.pod] = max(newest.get(track.pod, 0), track.usage.first_bucket + int(filled[-1]))
    # Where GPU metrics are the ones ahead, the containers' decide.
    reached = min(max(containers.values() or gpus.values(), default=0), bucket_of(now))
    running = (pod for pod, bucket in containers.items() if bucket >= reached and pod in gpus)
    late = [gpus[pod] for pod in running if gpus[pod] >= reached - GPU_LAG_BUCKETS]
    return min([reached, *late]) - PROVISIONAL_BUCKETS
