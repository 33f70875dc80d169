# For `promtool test rules`: the alerts on passes, from the metrics of serve. Time starts at the epoch.
rule_files: [rules.yaml]
evaluation_interval: 10m
tests:
  - name: passes come for five hours, with an error and a stuck action for some of them
    interval: 10m
    input_series:
      - series: gpu_rightsizer_last_pass_timestamp_seconds{job="gpu-rightsizer-serve", namespace="tools"}
        values: 0+600x30 18000+0x30
      - series: gpu_rightsizer_last_pass_errors{job="gpu-rightsizer-serve", namespace="tools"}
        values: 0 1 0+0x3 1+0x12 0+0x30
      - series: gpu_rightsizer_stuck_since_timestamp_seconds{job="gpu-rightsizer-serve", namespace="ml0", kind="Notebook", name="nb", action="stop-idle", phase="refused", code="undelivered"}
        values: _x6 0+0x6
    alert_rule_test:
      - {eval_time: 8h, alertname: GpuRightsizerPassesStopped, exp_alerts: []}
      - eval_time: 9h
        alertname: GpuRightsizerPassesStopped
        exp_alerts: &stopped
          - exp_labels: {namespace: tools, severity: warning}
            exp_annotations: {summary: "No pass of reconcile has been seen for 2 hours, or ever. Look at its CronJob, and whether serve is scraped."}
      - {eval_time: 100m, alertname: GpuRightsizerPassesFailing, exp_alerts: []}
      - eval_time: 150m
        alertname: GpuRightsizerPassesFailing
        exp_alerts:
          - exp_labels: {namespace: tools, severity: warning}
            exp_annotations: {summary: A part of each pass fails. The log of the last Job has the cause.}
      - {eval_time: 50m, alertname: GpuRightsizerActionStuck, exp_alerts: []}
      - eval_time: 70m
        alertname: GpuRightsizerActionStuck
        exp_alerts:
          - exp_labels: {job: gpu-rightsizer-serve, namespace: ml0, kind: Notebook, name: nb, action: stop-idle, phase: refused, code: undelivered, severity: warning}
            exp_annotations: {summary: "stop-idle of Notebook/nb is stuck: undelivered. The log of the last Job has the cause."}
      - {eval_time: 3h, alertname: GpuRightsizerActionStuck, exp_alerts: []}
  - name: no pass ever ends
    interval: 10m
    input_series: []
    alert_rule_test:
      - {eval_time: 1h, alertname: GpuRightsizerPassesStopped, exp_alerts: []}
      - {eval_time: 80m, alertname: GpuRightsizerPassesStopped, exp_alerts: *stopped}
