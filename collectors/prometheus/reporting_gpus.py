"""Which GPUs are being scraped right now. A 15-minute bucket cannot show that an exporter has just died."""

from collections import Counter

from collectors.prometheus import names
from collectors.prometheus.client import Prometheus
from collectors.prometheus.dcgm import DEVICE_LABELS, device_of
from collectors.prometheus.reader import Reader
from models.usage.buckets import BUCKET_SECONDS, Window


def reporting_gpus(prometheus: Prometheus, namespace: str, at: float) -> Counter[str]:
    """Counts each pod's devices with a sample of activity that the server does not yet take for stale."""
    reader = Reader(prometheus, namespace, Window(at - BUCKET_SECONDS, at))
    devices = {
        (key.pod, device_of(dict(zip(DEVICE_LABELS, key.extra, strict=True))))
        for activity in (names.GPU_UTIL, names.ENGINE_ACTIVE, names.SM_ACTIVE)
        for key in reader.latest(activity, DEVICE_LABELS)
    }
    return Counter(pod for pod, _ in devices)
