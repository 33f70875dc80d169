# For `promtool test rules`. Time starts at the epoch, which is when the one success happened.
rule_files: [rules.yaml]
evaluation_interval: 5m
tests:
  - interval: 5m
    input_series:
      - series: gpu_rightsizer_last_success_timestamp_seconds{job="gpu-rightsizer-serve", namespace="tools"}
        values: 0+0x480
      - series: gpu_rightsizer_idle_gpu_hours{job="gpu-rightsizer-serve", namespace="ml0"}
        values: 144+0x480
      - series: gpu_rightsizer_idle_gpu_hours{job="gpu-rightsizer-serve", namespace="ml1"}
        values: 7+0x480
      - series: gpu_rightsizer_regressed{job="gpu-rightsizer-serve", namespace="ml0", kind="Deployment", name="web"}
        values: 1+0x12
    alert_rule_test:
      - eval_time: 5m
        alertname: GpuRightsizerRegressed
        exp_alerts:
          - exp_labels: {job: gpu-rightsizer-serve, namespace: ml0, kind: Deployment, name: web, severity: warning}
            exp_annotations: {summary: Deployment/web in ml0 got worse after a change of size. recommend status says how to restore it.}
      - {eval_time: 2h, alertname: GpuRightsizerRegressed, exp_alerts: []}
      - {eval_time: 35h, alertname: GpuRightsizerReportStale, exp_alerts: []}
      - eval_time: 37h
        alertname: GpuRightsizerReportStale
        exp_alerts:
          - exp_labels: {job: gpu-rightsizer-serve, namespace: tools, severity: warning}
            exp_annotations: {summary: No run has succeeded for 36 hours. The pod's log has the cause.}
      - eval_time: 2h
        alertname: GpuRightsizerIdleGpus
        exp_alerts:
          - exp_labels: {job: gpu-rightsizer-serve, namespace: ml0, severity: info}
            exp_annotations: {summary: Idle workloads in ml0 have held 144 GPU-hours.}
      - {eval_time: 41h, alertname: GpuRightsizerNoReport, exp_alerts: []}
      - eval_time: 42h
        alertname: GpuRightsizerNoReport
        exp_alerts:
          - exp_labels: {job: gpu-rightsizer-serve, namespace: tools, severity: warning}
            exp_annotations: {summary: "gpu-rightsizer is down, is not scraped, or has never made a report."}
