# For `promtool test rules`: the alerts on passes, from kube-state-metrics. The CronJob is made at the epoch.
rule_files: [rules.yaml]
evaluation_interval: 10m
tests:
  - name: passes succeed for three hours, and then fail
    interval: 10m
    input_series:
      - &created
        series: kube_cronjob_created{namespace="tools", cronjob="gpu-rightsizer-reconcile"}
        values: 0+0x60
      - &scheduled
        series: kube_cronjob_status_last_schedule_time{namespace="tools", cronjob="gpu-rightsizer-reconcile"}
        values: 0+600x60
      - &succeeded
        series: kube_cronjob_status_last_successful_time{namespace="tools", cronjob="gpu-rightsizer-reconcile"}
        values: 30+600x18 10830+0x40
    alert_rule_test:
      - {eval_time: 4h, alertname: GpuRightsizerPassesFailing, exp_alerts: []}
      - eval_time: 270m
        alertname: GpuRightsizerPassesFailing
        exp_alerts: &failing
          - exp_labels: {namespace: tools, severity: warning}
            exp_annotations: {summary: "An action is stuck, or a part of each pass fails. The log of the last Job has the cause."}
      - {eval_time: 5h, alertname: GpuRightsizerPassesStopped, exp_alerts: []}
      - eval_time: 330m
        alertname: GpuRightsizerPassesStopped
        exp_alerts: &stopped
          - exp_labels: {namespace: tools, severity: warning}
            exp_annotations: {summary: "No pass of reconcile has succeeded for 2 hours, or kube-state-metrics does not show its CronJob."}
  - name: none ever succeeds
    interval: 10m
    input_series: [*created, *scheduled]
    alert_rule_test:
      - {eval_time: 90m, alertname: GpuRightsizerPassesFailing, exp_alerts: *failing}
      - {eval_time: 2h, alertname: GpuRightsizerPassesStopped, exp_alerts: []}
      - {eval_time: 150m, alertname: GpuRightsizerPassesStopped, exp_alerts: *stopped}
  - name: the CronJob is suspended after three hours
    interval: 10m
    input_series:
      - *created
      - *succeeded
      - series: kube_cronjob_status_last_schedule_time{namespace="tools", cronjob="gpu-rightsizer-reconcile"}
        values: 0+600x18 10800+0x40
    alert_rule_test:
      - {eval_time: 6h, alertname: GpuRightsizerPassesFailing, exp_alerts: []}
      - {eval_time: 6h, alertname: GpuRightsizerPassesStopped, exp_alerts: *stopped}
  - name: the CronJob is gone
    interval: 10m
    input_series: []
    alert_rule_test:
      - {eval_time: 20m, alertname: GpuRightsizerPassesStopped, exp_alerts: *stopped}
