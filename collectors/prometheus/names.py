"""Every metric that is read, under each name that it has had, and the usual spelling of its labels.

Each name comes with how many of its units make one of ours. Azure Monitor gives names back in any case.
"""

from collections.abc import Mapping
from functools import cache, lru_cache
from itertools import chain

from models.kube.kinds import load_kinds
from models.quantities import MIB

MetricNames = Mapping[str, float]

# dcgm-exporter up to 4.8, from 4.9, and in its legacy mode. Ours are shares of 1, MiB and watts.
GPU_UTIL: MetricNames = {
    "DCGM_FI_DEV_GPU_UTIL": 100,
    "DCGM_FI_DEV_GPU_UTIL_RATIO": 1,
    "dcgm_gpu_utilization": 100,
}
ENGINE_ACTIVE: MetricNames = {
    "DCGM_FI_PROF_GR_ENGINE_ACTIVE": 1,
    "DCGM_FI_PROF_GR_ENGINE_UTIL_RATIO": 1,
    "dcgm_fi_prof_gr_engine_active": 1,
}
SM_ACTIVE: MetricNames = {
    "DCGM_FI_PROF_SM_ACTIVE": 1,
    "DCGM_FI_PROF_SM_UTIL_RATIO": 1,
    "dcgm_fi_prof_sm_active": 1,
}
DRAM_ACTIVE: MetricNames = {
    "DCGM_FI_PROF_DRAM_ACTIVE": 1,
    "DCGM_FI_PROF_DRAM_UTIL_RATIO": 1,
    "dcgm_fi_prof_dram_active": 1,
}
MEMORY_ACTIVE: MetricNames = {
    "DCGM_FI_DEV_MEM_COPY_UTIL": 100,
    "DCGM_FI_DEV_MEMORY_UTIL_RATIO": 1,
    "dcgm_mem_copy_utilization": 100,
}
ENCODER: MetricNames = {
    "DCGM_FI_DEV_ENC_UTIL": 100,
    "DCGM_FI_DEV_ENC_UTIL_RATIO": 1,
    "dcgm_enc_utilization": 100,
}
DECODER: MetricNames = {
    "DCGM_FI_DEV_DEC_UTIL": 100,
    "DCGM_FI_DEV_DEC_UTIL_RATIO": 1,
    "dcgm_dec_utilization": 100,
}
FRAMEBUFFER: MetricNames = {"DCGM_FI_DEV_FB_USED": 1, "DCGM_FI_DEV_FB_USED_BYTES": MIB, "dcgm_fb_used": 1}
POWER: MetricNames = {"DCGM_FI_DEV_POWER_USAGE": 1, "DCGM_FI_DEV_BOARD_POWER_WATTS": 1, "dcgm_power_usage": 1}
DCGM = (GPU_UTIL, ENGINE_ACTIVE, SM_ACTIVE, DRAM_ACTIVE, MEMORY_ACTIVE, ENCODER, DECODER, FRAMEBUFFER, POWER)
# Each pod's own, from HAMi, from HAMi under its older names, and from KAI. HAMi's ratio is in percent.
POD_ACTIVITY: MetricNames = {
    "hami_container_device_utilization_ratio": 100,
    "Device_utilization_desc_of_container": 100,
    "gpu_fractioning_gpu_sm_utilization_percent": 100,
}
POD_MEMORY: MetricNames = {
    "hami_vgpu_memory_used_bytes": MIB,
    "vGPU_device_memory_usage_in_bytes": MIB,
    "gpu_fractioning_gpu_memory_used_bytes": MIB,
}
OLDER_HAMI = ("Device_utilization_desc_of_container", "vGPU_device_memory_usage_in_bytes")
HAMI_CARD_ACTIVITY: MetricNames = {"hami_host_gpu_utilization_ratio": 100, "HostCoreUtilization": 100}
HAMI_CARD_MEMORY: MetricNames = {"hami_host_gpu_memory_used_bytes": MIB, "HostGPUMemoryUsage": MIB}

MAYBE_PERCENT = frozenset(f"DCGM_FI_DEV_{part}_UTIL_RATIO" for part in ("GPU", "MEMORY", "ENC", "DEC"))
"""DCGM 4.6 knows these as aliases of the old fields, so an exporter built on it gives them in percent."""

CPU_SECONDS: MetricNames = {"container_cpu_usage_seconds_total": 1}
WORKING_SET: MetricNames = {"container_memory_working_set_bytes": 1}
RSS: MetricNames = {"container_memory_rss": 1}
THROTTLED_PERIODS: MetricNames = {"container_cpu_cfs_throttled_periods_total": 1}
PERIODS: MetricNames = {"container_cpu_cfs_periods_total": 1}
OOM_EVENTS: MetricNames = {"container_oom_events_total": 1}
CADVISOR = (CPU_SECONDS, WORKING_SET, RSS, THROTTLED_PERIODS, PERIODS, OOM_EVENTS)

KV_CACHE: MetricNames = {"vllm:kv_cache_usage_perc": 1, "vllm:gpu_cache_usage_perc": 1}
CACHE_CONFIG: MetricNames = {"vllm:cache_config_info": 1}
QUEUE: MetricNames = {"vllm:num_requests_waiting": 1}

# Only a server's count of requests is listed, with the unit of the times that go with it. Ours is seconds.
# Knative's kn_queueproxy_app_duration_seconds, gone in 1.21, is left out: it rounds down to whole seconds.
KNATIVE_INVOCATIONS = "kn_serving_invocation_duration_seconds_count"
REQUESTS_SERVED: MetricNames = {
    "vllm:e2e_request_latency_seconds_count": 1,
    "nv_inference_request_success": 1e6,
    "revision_request_latencies_count": 1e3,
    KNATIVE_INVOCATIONS: 1,
}
REQUEST_TIME = {"nv_inference_request_success": "nv_inference_request_duration_us"}
"""The total time of the requests, where their count is no part of a histogram."""

KUEUE_PENDING = "kueue_cluster_queue_resource_pending"


def _of_containers(suffix: str) -> MetricNames:
    return {f"kube_pod_container_{suffix}": 1, f"kube_pod_init_container_{suffix}": 1}


PHASE: MetricNames = {"kube_pod_status_phase": 1}
REQUESTS = _of_containers("resource_requests")
LIMITS = _of_containers("resource_limits")
RESTARTS = _of_containers("status_restarts_total")
LAST_REASON = _of_containers("status_last_terminated_reason")
END_REASON = _of_containers("status_terminated_reason")
WAITING_REASON = _of_containers("status_waiting_reason")
EXIT_CODE: MetricNames = {"kube_pod_container_status_last_terminated_exitcode": 1}
CONTAINER_INFO = _of_containers("info")
POD_INFO, POD_OWNER, POD_LABELS = "kube_pod_info", "kube_pod_owner", "kube_pod_labels"
REPLICA_SET_OWNER, JOB_OWNER, JOB_LABELS = "kube_replicaset_owner", "kube_job_owner", "kube_job_labels"
KUBE_STATE = (
    *(PHASE, REQUESTS, LIMITS, RESTARTS, LAST_REASON, END_REASON, WAITING_REASON, EXIT_CODE, CONTAINER_INFO),
    (POD_INFO, POD_OWNER, POD_LABELS, REPLICA_SET_OWNER, JOB_OWNER, JOB_LABELS),
)
ALL = (
    *DCGM,
    POD_ACTIVITY,
    POD_MEMORY,
    *CADVISOR,
    KV_CACHE,
    CACHE_CONFIG,
    QUEUE,
    REQUESTS_SERVED,
    *KUBE_STATE,
)
SELDOM_READ = (MEMORY_ACTIVE, ENCODER, POWER, RSS, PERIODS)
"""Read only where other metrics call for them, and listed only then."""


Labels = dict[str, str]

_KNOWN_METRICS = frozenset(chain(*ALL))
_METRICS = {name.lower(): name for name in sorted(_KNOWN_METRICS)}
_KEYS = {key.lower(): key for key in ("modelName", "GPU_I_ID", "GPU_I_PROFILE")}
_WORD_LABELS = ("phase", "reason", "restart_policy", "owner_kind", "created_by_kind")
_WORDS = (
    *("Running", "Pending", "Always", "Completed", "OOMKilled", "Error", "ContainerCannotRun", "StartError"),
    *("CrashLoopBackOff", "RunContainerError", "ImagePullBackOff", "ErrImagePull", "ContainerCreating"),
    *("CreateContainerError", "CreateContainerConfigError", "PodInitializing"),
    *("ReplicaSet", "Node", "ConfigMap"),
)
_PLACEHOLDERS = frozenset({"", "N/A", "[N/A]", "n/a", "[n/a]", "<none>", "<nil>", "<unknown>", "<<<NULL>>>"})


def canonical(labels: Labels) -> Labels:
    """Puts known names and words in their usual case, and drops values such as `N/A`.

    The labels are changed in place, since they are part of a reply that nothing else reads.
    """
    keys, words = _canonical_keys(written := tuple(labels))
    found = labels if keys == written else dict(zip(keys, labels.values(), strict=True))
    for key in words:
        found[key] = _usual_words().get(found[key].lower(), found[key])
    if (name := found.get("__name__")) and name not in _KNOWN_METRICS:
        found["__name__"] = _METRICS.get(name.lower(), name)
    if _PLACEHOLDERS.isdisjoint(found.values()):
        return found
    # Without its profile, a slice would pass for a whole card.
    return {
        key: value
        for key, value in found.items()
        if value not in _PLACEHOLDERS or (value and key == "GPU_I_PROFILE")
    }


@lru_cache(maxsize=1024)  # series of one metric have the same keys
def _canonical_keys(keys: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns the keys in their usual case, and those of them whose values are Kubernetes' own words."""
    usual = tuple(map(canonical_key, keys))
    return usual, tuple(key for key in usual if key in _WORD_LABELS)


def canonical_key(key: str) -> str:
    return key if key in ("UUID", "Hostname") else _KEYS.get(key.lower(), key.lower())


@cache
def _usual_words() -> dict[str, str]:
    return {word.lower(): word for word in (*_WORDS, *(kind.kind for kind in load_kinds().values()))}
