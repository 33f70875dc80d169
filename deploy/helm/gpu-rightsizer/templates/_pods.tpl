{{/* What every pod has, up to its volumes and containers. Takes (list $ COMPONENT ACCOUNT-SUFFIX). */}}
{{- define "rightsizer.pod" -}}
{{- $ := index . 0 -}}
{{- $name := include "rightsizer.name" $ -}}
{{- $own := include "rightsizer.selector" (list $ (index . 1)) | fromYaml -}}
{{- if and (eq ($.Values.prometheus.auth | default "") "azure") (has (index . 2) (list "" "-reconcile")) -}}
{{- /* AKS gives a pod its workload identity only under this label. */ -}}
{{- $_ := set $own "azure.workload.identity/use" "true" -}}
{{- end -}}
metadata:
  labels:
    {{- merge (dict "gpu-rightsizer/store" $name) $own $.Values.podLabels | toYaml | nindent 4 }}
  {{- with $.Values.podAnnotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  serviceAccountName: {{ $name }}{{ index . 2 }}
  enableServiceLinks: false
  securityContext:
    runAsNonRoot: true
    seccompProfile: {type: RuntimeDefault}
    {{- $openshift := $.Capabilities.APIVersions.Has "security.openshift.io/v1" }}
    {{- if not (or $openshift $.Values.openshift.enabled $.Values.openshift.monitoring) }}
    runAsUser: {{ int64 $.Values.userId }}
    runAsGroup: {{ int64 $.Values.userId }}
    fsGroup: {{ int64 $.Values.userId }}
    fsGroupChangePolicy: OnRootMismatch
    {{- end }}
  {{- if eq $.Values.store.accessMode "ReadWriteOnce" }}
  # The store's volume attaches to one node. Each pod matches this itself, so the first may go anywhere.
  affinity:
    podAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        - topologyKey: kubernetes.io/hostname
          labelSelector:
            matchLabels:
              gpu-rightsizer/store: {{ $name }}
  {{- end }}
  {{- with $.Values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ toJson . }}
    {{- end }}
  {{- end }}
  {{- range $key, $value := pick $.Values "nodeSelector" "tolerations" "priorityClassName" }}
  {{- if $value }}
  {{ $key }}: {{ toJson $value }}
  {{- end }}
  {{- end }}
{{- end -}}

{{- define "rightsizer.restricted" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end -}}

{{- define "rightsizer.image" -}}
{{- $image := .Values.image -}}
{{- $version := $image.digest | empty | ternary (printf ":%s" ($image.tag | default .Chart.AppVersion)) (printf "@%s" $image.digest) -}}
image: {{ print $image.repository $version | toJson }}
imagePullPolicy: {{ $image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{ include "rightsizer.restricted" . }}
{{- end -}}

{{- define "rightsizer.volumes" -}}
- name: store
  persistentVolumeClaim:
    claimName: {{ .Values.store.existingClaim | default (printf "%s-store" (include "rightsizer.name" .)) | toJson }}
- name: tmp
  emptyDir: {sizeLimit: 1Gi}
{{- end -}}

{{/* A CronJob's spec, up to the Job's own fields. Takes (list $ SCHEDULE). */}}
{{- define "rightsizer.scheduled" -}}
{{- $ := first . -}}
schedule: {{ last . | toJson }}
timeZone: {{ $.Values.timeZone | toJson }}
concurrencyPolicy: Forbid
startingDeadlineSeconds: 3600
successfulJobsHistoryLimit: 1
failedJobsHistoryLimit: 3
jobTemplate:
  spec:
    activeDeadlineSeconds: {{ int64 $.Values.deadlineSeconds }}
{{- end -}}
