{{- /* Lets whoever has `view`, `edit` or `admin` in a namespace read its SizeRecommendations. */ -}}
{{- if and (has "publish" (.Values.automation | default dict).actions) .Values.rbac.create .Values.rbac.clusterWide }}
{{- $metadata := include "rightsizer.metadata" (list . "tenant-view") | fromYaml }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ printf "%s:%s" .Release.Namespace $metadata.name | quote }}
  labels:
    {{- toYaml $metadata.labels | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - {apiGroups: [gpu-rightsizer.io], resources: [sizerecommendations], verbs: [get, list, watch]}
{{- end }}
