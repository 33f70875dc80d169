{{- $alerts := (.Values.automation).alerts | default dict }}
{{- $acts := (include "rightsizer.automation" . | fromJson).policy.actions }}
{{- if and $acts (or $alerts.enabled .Values.serve.alerts.enabled) }}
{{- $hours := $alerts.staleAfterHours | default 2 | int64 }}
{{- $longest := printf "%dm" (add (div (int64 .Values.deadlineSeconds) 60) 15) }}
{{- $job := printf "job=\"%s-serve\"" (include "rightsizer.name" .) }}
{{- $own := printf "{%s,namespace=%q}" $job .Release.Namespace }}
{{- $cronjob := printf "{namespace=%q,cronjob=%q}" .Release.Namespace (include "rightsizer.reconcileName" .) }}
{{- $succeeded := printf "(max(kube_cronjob_status_last_successful_time%s) or max(kube_cronjob_created%s))" $cronjob $cronjob }}
{{- $labels := dict "severity" "warning" "namespace" .Release.Namespace | toJson }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- $metadata := include "rightsizer.metadata" (list . "reconcile") | fromYaml }}
  {{- merge $metadata (dict "labels" ($alerts.labels | default .Values.serve.alerts.labels)) | toYaml | nindent 2 }}
spec:
  groups:
    - name: gpu-rightsizer-reconcile
      rules:
        {{- if .Values.serve.enabled }}
        - alert: GpuRightsizerPassesStopped
          expr: absent(time() - gpu_rightsizer_last_pass_timestamp_seconds{{ $own }} < {{ $hours }} * 3600)
          for: {{ $longest }}
          labels: {{ $labels }}
          annotations:
            summary: No pass of reconcile has been seen for {{ $hours }} hours, or ever. Look at its CronJob, and whether serve is scraped.
        - alert: GpuRightsizerPassesFailing
          expr: max(gpu_rightsizer_last_pass_errors{{ $own }}) > 0
          for: {{ $longest }}
          labels: {{ $labels }}
          annotations:
            summary: A part of each pass fails. The log of the last Job has the cause.
        - alert: GpuRightsizerActionStuck
          expr: gpu_rightsizer_stuck_since_timestamp_seconds{ {{- $job -}} }
          labels: {severity: warning}
          annotations:
            summary: {{ `'{{ $labels.action }} of {{ $labels.kind }}/{{ $labels.name }} is stuck: {{ or $labels.code $labels.phase }}. The log of the last Job has the cause.'` }}
        {{- else }}
        {{- /* kube-state-metrics knows only how a Job ended. A pass with an error or a stuck action fails. */}}
        - alert: GpuRightsizerPassesStopped
          expr: absent(time() - {{ $succeeded }} < {{ $hours }} * 3600)
          for: 15m
          labels: {{ $labels }}
          annotations:
            summary: No pass of reconcile has succeeded for {{ $hours }} hours, or kube-state-metrics does not show its CronJob.
        - alert: GpuRightsizerPassesFailing
          expr: max(kube_cronjob_status_last_schedule_time{{ $cronjob }}) > {{ $succeeded }}
          for: {{ $longest }}
          labels: {{ $labels }}
          annotations:
            summary: An action is stuck, or a part of each pass fails. The log of the last Job has the cause.
        {{- end }}
{{- end }}
