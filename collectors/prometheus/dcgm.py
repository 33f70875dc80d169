"""Reads from dcgm-exporter what each GPU and MIG slice did while a pod held it, and which report now."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from collectors.prometheus import names
from collectors.prometheus.client import Prometheus
from collectors.prometheus.discovery import in_both_cases, pod_and_container
from collectors.prometheus.gauges import Gauge, read_gauges
from collectors.prometheus.names import canonical
from collectors.prometheus.promql import matcher
from collectors.prometheus.queries import SeriesByContainer, SeriesKey, buckets_where, joined, merged
from collectors.prometheus.reader import Reader
from collectors.prometheus.shared_cards import CARD_LABELS, cards_with_pods, with_own_figures
from models.devices.catalog import Catalog
from models.usage.buckets import BUCKET_SECONDS, Metric, Usage, Window, merge
from models.usage.workloads import Device

DEVICE_LABELS = (
    "UUID",
    "uuid",
    "GPU_I_ID",
    "GPU_I_PROFILE",
    "modelName",
    "Hostname",
    "hostname",
    "gpu",
    "vgpu",
)
_MODEL = DEVICE_LABELS.index("modelName")
_WHOLE, _SLICE = (("GPU_I_PROFILE", "=", ""),), (("GPU_I_PROFILE", "!=", ""),)
_SHARES = (
    Metric.GPU_MEAN,
    Metric.GPU_PEAK,
    Metric.ENGINE_PEAK,
    Metric.SM_PEAK,
    Metric.DRAM_PEAK,
    Metric.GPU_ENCODER_PEAK,
    Metric.GPU_DECODER_PEAK,
)

_PROFILE = re.compile(r"([1-9]c\.)?[1-9]g\.[1-9]\d*gb([+.,-][a-z.+,-]+)?")

_MAX_SHARE = 1.5  # saturated slices have been seen to read 1.29; that is full, not junk
_MAX_WATTS = 5000
_MAX_UNKNOWN_CARD_MIB = 1024**2
_BUSY_SHARE = 0.05


def read_devices(reader: Reader, catalog: Catalog) -> dict[tuple[str, str, Device], Usage]:
    """Reads usage by pod, container and device. The container is empty where the exporter names none."""
    most_mib = lru_cache(partial(_most_mib, catalog))
    share = partial(Gauge, ceiling=lambda _: _MAX_SHARE, labels=DEVICE_LABELS)
    activity = partial(share, peak=Metric.GPU_PEAK, mean=Metric.GPU_MEAN)
    # Most cards never use their video engines, so only those that did are read in full.
    video = (
        share(names.ENCODER, peak=Metric.GPU_ENCODER_PEAK, wanted=_may_encode(reader, catalog)),
        share(names.DECODER, peak=Metric.GPU_DECODER_PEAK),
    )
    in_use = reader.ever_positive(*(gauge.queries()[0] for gauge in video))
    found = joined(
        *read_gauges(
            reader,
            activity(names.GPU_UTIL, filters=_WHOLE),  # on a slice it is absent or always zero
            activity(names.ENGINE_ACTIVE, filters=_SLICE),
            # Also where a card is plainly busy: only there does a counter that is stuck at zero show.
            share(names.ENGINE_ACTIVE, peak=Metric.ENGINE_PEAK, filters=_WHOLE),
            share(names.SM_ACTIVE, peak=Metric.SM_PEAK),
            share(names.DRAM_ACTIVE, peak=Metric.DRAM_PEAK),
            Gauge(
                names.FRAMEBUFFER,
                lambda key: most_mib(key.extra[_MODEL]),
                Metric.GPU_MEMORY_PEAK,
                labels=DEVICE_LABELS,
            ),
            *(replace(gauge, wanted=keys) for gauge, keys in zip(video, in_use, strict=True)),
        )
    )
    for fallback, evidence in ((names.ENGINE_ACTIVE, Metric.ENGINE_PEAK), (names.SM_ACTIVE, Metric.SM_PEAK)):
        wanted = buckets_where(found, partial(_lacks, Metric.GPU_PEAK, evidence))
        found |= _with(found, read_gauges(reader, activity(fallback, wanted=wanted)))
    no_bandwidth = buckets_where(found, partial(_lacks, Metric.DRAM_PEAK, Metric.GPU_PEAK))
    # Power tells an idle card from a stuck counter, and a busy one from a hung one.
    pinned = buckets_where(
        found, lambda usage: (usage.get(Metric.GPU_PEAK) == 0) | (usage.get(Metric.GPU_MEAN) >= 0.99)
    )
    extras = read_gauges(
        reader,
        share(names.MEMORY_ACTIVE, peak=Metric.DRAM_PEAK, filters=_WHOLE, wanted=no_bandwidth),
        Gauge(names.POWER, lambda _: _MAX_WATTS, None, Metric.POWER_MEAN, DEVICE_LABELS, _WHOLE, pinned),
    )
    found |= _with(found, extras)
    for usage in found.values():
        for metric in _SHARES:
            if metric in usage.series:
                np.minimum(usage.series[metric], 1, out=usage.series[metric])
        for metric in (Metric.GPU_ENCODER_PEAK, Metric.GPU_DECODER_PEAK):
            if (row := usage.series.get(metric)) is not None:
                row[row == 0] = np.nan  # as on a card that was not read in full
    return with_own_figures(reader, merged(_of_device(key, usage) for key, usage in found.items()))


def _may_encode(reader: Reader, catalog: Catalog) -> dict[SeriesKey, None]:
    """Finds the devices that may have a video encoder. Exporters give a series of zeros for the others."""

    @lru_cache
    def has_encoder(model_name: str) -> bool:
        return (model := catalog.find(model_name)) is None or model.has_encoder

    families = (names.GPU_UTIL, names.ENGINE_ACTIVE, names.SM_ACTIVE, names.FRAMEBUFFER)
    keys = (key for family in families for key in reader.keys(family, DEVICE_LABELS))
    return {key: None for key in keys if has_encoder(key.extra[_MODEL])}


def _of_device(key: SeriesKey, usage: Usage) -> tuple[tuple[str, str, Device], Usage]:
    """Keys usage by device. The shares of a slice of no known size mean nothing, and count as dropped."""
    device = device_of(dict(zip(DEVICE_LABELS, key.extra, strict=True)))
    if (device.profile or device.instance) and not _PROFILE.fullmatch(device.profile or ""):
        device = replace(device, profile=None)
        usage = Usage(usage.first_bucket, {Metric.DROPPED_SAMPLES: np.ones(usage.length)})
    return (key.pod, key.container, device), usage


def busy_without_pod(prometheus: Prometheus, at: float) -> list[Device]:
    """Finds the devices, across the cluster, that worked in the hour before `at` with no pod named."""
    no_pod = matcher("exported_pod", "=", ""), matcher("pod_name", "=", "")
    busy = " or ".join(
        f"avg_over_time({prometheus.selector(spelling, *no_pod)}[1h]) > {_BUSY_SHARE * unit:g} "
        f"<= {100 if name in names.MAYBE_PERCENT else unit:g}"
        for name, unit in {**names.GPU_UTIL, **names.ENGINE_ACTIVE}.items()
        for spelling in in_both_cases([name])
    )
    series = [canonical(result["metric"]) for result in prometheus.instant(busy, at, None)]
    devices = {device_of(labels) for labels in series if not pod_and_container(labels)[0]}
    # Beside pods that have figures of their own, the card's series names none.
    shared = cards_with_pods(prometheus, {device.uuid for device in devices}, at) if devices else ()
    devices = {device for device in devices if device.uuid not in shared}
    return sorted(devices, key=lambda device: (device.node, device.index, device.instance))


def device_of(labels: Mapping[str, str]) -> Device:
    node, index = labels.get("Hostname") or labels.get("hostname", ""), labels.get("gpu", "")
    return Device(
        uuid=labels.get("UUID") or labels.get("uuid") or f"{node}/{index}",
        instance=labels.get("GPU_I_ID", ""),
        model_name=labels.get("modelName", ""),
        profile=labels.get("GPU_I_PROFILE") or None,
        node=node,
        index=index,
        vgpu=labels.get("vgpu", ""),
    )


def _with(found: SeriesByContainer, more: list[SeriesByContainer]) -> SeriesByContainer:
    """Returns the devices that `more` adds to, with all that is known of them."""
    return {key: merge([found.get(key, Usage()), usage]) for key, usage in joined(*more).items()}


def _lacks(metric: Metric, evidence: Metric, usage: Usage) -> NDArray[np.bool_]:
    return np.isnan(usage.get(metric)) & ~np.isnan(usage.get(evidence))


def _most_mib(catalog: Catalog, model_name: str) -> float:
    model = catalog.find(model_name)
    return round(model.memory_mib * 1.1) if model else _MAX_UNKNOWN_CARD_MIB


def reporting_gpus(prometheus: Prometheus, namespace: str, at: float) -> Counter[str]:
    """Counts each pod's devices with a sample of activity that the server does not yet take for stale."""
    reader = Reader(prometheus, namespace, Window(at - BUCKET_SECONDS, at))
    devices = {
        (key.pod, device_of(dict(zip(DEVICE_LABELS, key.extra, strict=True))))
        for activity in (names.GPU_UTIL, names.ENGINE_ACTIVE, names.SM_ACTIVE)
        for key in reader.latest(activity, DEVICE_LABELS)
    }
    own = {(key.pod, max(key.extra)) for key in reader.latest(names.POD_ACTIVITY, CARD_LABELS)}
    return Counter(pod for pod, _ in devices) | Counter(pod for pod, _ in own)
