"""dcgm-exporter's series for one card or slice, in each generation of names and each style of labels."""

import re

import numpy as np

from tests.scenarios.pods import FROM_UTIL
from tests.scenarios.signals import sample, scraped
from tests.servers.nodes import CARDS

_MIB = 2**20
# reading -> (name up to 4.8, name from 4.9, factor from the old unit to the new, name in legacy mode)
_METRICS = {
    "util": ("DEV_GPU_UTIL", "DEV_GPU_UTIL_RATIO", 0.01, "gpu_utilization"),
    "mem_copy": ("DEV_MEM_COPY_UTIL", "DEV_MEMORY_UTIL_RATIO", 0.01, "mem_copy_utilization"),
    "encoder": ("DEV_ENC_UTIL", "DEV_ENC_UTIL_RATIO", 0.01, "enc_utilization"),
    "decoder": ("DEV_DEC_UTIL", "DEV_DEC_UTIL_RATIO", 0.01, "dec_utilization"),
    "engine": ("PROF_GR_ENGINE_ACTIVE", "PROF_GR_ENGINE_UTIL_RATIO", 1, "fi_prof_gr_engine_active"),
    "dram": ("PROF_DRAM_ACTIVE", "PROF_DRAM_UTIL_RATIO", 1, "fi_prof_dram_active"),
    "sm": ("PROF_SM_ACTIVE", "PROF_SM_UTIL_RATIO", 1, "fi_prof_sm_active"),
    "tensor": ("PROF_PIPE_TENSOR_ACTIVE", "PROF_TENSOR_UTIL_RATIO", 1, "fi_prof_pipe_tensor_active"),
    "used": ("DEV_FB_USED", "DEV_FB_USED_BYTES", _MIB, "fb_used"),
    "free": ("DEV_FB_FREE", "DEV_FB_FREE_BYTES", _MIB, "fb_free"),
    "capacity": (None, "DEV_FB_CAPACITY_BYTES", _MIB, None),
    "power": ("DEV_POWER_USAGE", "DEV_BOARD_POWER_WATTS", 1, "power_usage"),
}
_WORKLOAD_LABELS = {
    "exported": ("exported_namespace", "exported_pod", "exported_container"),
    "plain": ("namespace", "pod", "container"),
    "legacy": ("pod_namespace", "pod_name", "container_name"),
}


def device_series(gpu, node, holder, times, generation, style, stale_at):
    """`holder` is (namespace, pod, container), or () for a device that no pod holds."""
    labels = _labels(gpu, node, holder, style, "hostname" if generation == "new" else "Hostname")
    for reading, values in _readings(gpu, times).items():
        old, new, factor, legacy = _METRICS[reading]
        name = {"old": old, "new": new, "legacy": legacy}[generation]
        if name:
            prefix = "dcgm_" if generation == "legacy" else "DCGM_FI_"
            yield scraped(
                prefix + name, labels, times, values * (factor if generation == "new" else 1), stale_at
            )


def _readings(gpu, times):
    def given(signal, otherwise):
        return otherwise if signal is FROM_UTIL else sample(signal, times)

    util, used = sample(gpu.util, times), sample(gpu.fb_mib, times)
    dram = given(gpu.dram, util / 200)
    total = gpu.total_mib or _total_mib(gpu)
    readings = {
        "engine": given(gpu.engine, util / 100),
        "dram": dram,
        "sm": sample(gpu.sm, times),
        "tensor": sample(gpu.tensor, times),
        "used": used,
        "free": np.maximum(total - used, 0),
        "capacity": np.where(np.isnan(used), np.nan, total),
        "power": given(gpu.power, 55 + 3 * util),
    }
    if gpu.profile:
        return readings
    video = {"encoder": sample(gpu.encoder, times), "decoder": sample(gpu.decoder, times)}
    video = {name: np.where(np.isnan(util) & (values == 0), np.nan, values) for name, values in video.items()}
    return readings | video | {"util": util, "mem_copy": given(gpu.mem_copy, dram * 100)}


def _total_mib(gpu):
    """NaN, so that no free memory is exported, where neither CARDS nor the names tell the size."""
    for card in CARDS.values():
        if card.product == gpu.model.replace(" ", "-") and (not gpu.profile or gpu.profile in card.slices):
            return card.slices[gpu.profile][0] if gpu.profile else card.memory_mib
    size = re.search(r"(\d+)gb", (gpu.profile or gpu.model).lower())
    return int(size[1]) * 1024 if size else np.nan


def _labels(gpu, node, holder, style, host_label):
    labels = {
        "job": "nvidia-dcgm-exporter",
        "instance": f"{node}:9400",
        host_label: node,
        "gpu": str(gpu.index),
        "uuid" if style == "legacy" else "UUID": gpu.uuid,
        "device": f"nvidia{gpu.index}",
        "modelName": gpu.model,
    }
    if gpu.profile:
        labels |= {"GPU_I_PROFILE": gpu.profile, "GPU_I_ID": str(gpu.instance_id)}
    if style != "plain":
        exporter = ("gpu-operator", f"nvidia-dcgm-exporter-{node}", "nvidia-dcgm-exporter")
        labels |= dict(zip(_WORKLOAD_LABELS["plain"], exporter, strict=True))
    return labels | dict(zip(_WORKLOAD_LABELS[style], holder, strict=False)) | gpu.labels
