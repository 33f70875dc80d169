"""What a past pod really held, from what it asked for and the devices that it was seen on."""

from models.sizes import Gpu
from models.usage.workloads import PodUsage


def gpu_then(pod: PodUsage, asked: Gpu | None, now: Gpu | None) -> Gpu | None:
    """Works out a past pod's GPU, as its request shows neither sharing nor, under `single`, the slice."""
    if asked and asked.is_claim and asked.share and asked.share.fraction:
        return asked
    if asked is None and now and now.is_claim:  # kube-state-metrics does not show a claim
        asked = now.model_copy(update={"profile": None})
    if asked is None or now is None:
        return asked or (now if now and (now.share or pod.devices) else None)
    same = asked.resource == now.resource
    profile = pod.devices[0].device.profile if pod.devices else now.profile if same else None
    stated = asked.share is not None and asked.share.by != "time-slicing"
    share = now.share if same and not stated else asked.share
    return asked.model_copy(update={"profile": asked.profile or profile, "share": share})
