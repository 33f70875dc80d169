"""Every metric that is read, under each name that it has had, with how many of its units make one of ours."""

from collections.abc import Mapping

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
QUEUE: MetricNames = {"vllm:num_requests_waiting": 1}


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
ALL = (*DCGM, *CADVISOR, KV_CACHE, QUEUE, *KUBE_STATE)
SELDOM_READ = (MEMORY_ACTIVE, ENCODER, POWER, RSS, PERIODS)
"""Read only where other metrics call for them, and listed only then."""
