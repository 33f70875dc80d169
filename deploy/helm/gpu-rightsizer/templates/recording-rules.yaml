{{- /* collectors/prometheus/recorded.py explains these rules, and a test compares them with its queries. */}}
{{- with .Values.recordingRules }}
{{- if .enabled }}
{{- $bucket := "14m59s999ms" }}
{{- $containers := `{container!="",container!="POD"}` }}
{{- $activity := list "DEV_GPU_UTIL" "DEV_GPU_UTIL_RATIO" "PROF_GR_ENGINE_ACTIVE" "PROF_GR_ENGINE_UTIL_RATIO" }}
{{- $peaks := concat $activity (list
  "PROF_SM_ACTIVE" "PROF_SM_UTIL_RATIO" "PROF_DRAM_ACTIVE" "PROF_DRAM_UTIL_RATIO" "DEV_FB_USED" "DEV_FB_USED_BYTES"
  "DEV_ENC_UTIL" "DEV_ENC_UTIL_RATIO" "DEV_DEC_UTIL" "DEV_DEC_UTIL_RATIO"
) }}
{{- $means := concat $activity (list "DEV_POWER_USAGE" "DEV_BOARD_POWER_WATTS") }}
{{- $rules := dict }}
{{- range $function, $fields := dict "max" $peaks "avg" $means }}
{{- range $fields }}
{{- $_ := set $rules (printf "DCGM_FI_%s:%s15m" . $function) (printf "%s_over_time(DCGM_FI_%s[%s])" $function . $bucket) }}
{{- end }}
{{- end }}
{{- $memory := "container_memory_working_set_bytes" }}
{{- $_ := set $rules (printf "%s:max15m" $memory) (printf "max_over_time(%s%s[%s])" $memory $containers $bucket) }}
{{- $cpu := "container_cpu_usage_seconds_total" }}
{{- $interval := int .cadvisorIntervalSeconds }}
{{- $rate := printf "rate(%s%s[%%ds999ms])" $cpu $containers }}
{{- $_ := set $rules (printf "%s:mean15m_%ds" $cpu $interval) (printf $rate (add 899 $interval)) }}
{{- $burst := printf "max_over_time(%s[%s:5m])" (printf $rate (add 299 $interval)) $bucket }}
{{- $_ := set $rules (printf "%s:burst15m_%ds" $cpu $interval) $burst }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- $metadata := include "rightsizer.metadata" (list $ "buckets") | fromYaml }}
  {{- merge $metadata (dict "labels" .labels) | toYaml | nindent 2 }}
spec:
  groups:
    - name: gpu-rightsizer-buckets
      interval: 15m
      rules:
        {{- range $name, $expression := $rules }}
        - record: gpu_rightsizer:{{ $name }}
          expr: {{ printf "last_over_time(%s[%s:15m] offset 5m1ms)" $expression $bucket | squote }}
        {{- end }}
{{- end }}
{{- end }}
