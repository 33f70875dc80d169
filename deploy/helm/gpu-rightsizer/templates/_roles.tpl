{{/*
A role and its binding. Takes a dictionary of:
  root        $
  account     the component whose ServiceAccount gets it
  purpose     the end of the name
  namespaces  where; if empty, across the cluster
  rules       or `existing`, the name of a ClusterRole to bind
*/}}
{{- define "rightsizer.grant" -}}
{{- $root := .root -}}
{{- $account := include "rightsizer.metadata" (list $root .account) | fromYaml -}}
{{- /* With the release's namespace, since releases of one name can grant in the same place. */ -}}
{{- $name := printf "%s:%s:%s" $root.Release.Namespace $account.name .purpose -}}
{{- range $namespace := .namespaces | default (list "") }}
{{- $kind := ternary "ClusterRole" "Role" (empty $namespace) }}
{{- $metadata := dict "name" $name "labels" $account.labels }}
{{- if $namespace }}{{ $_ := set $metadata "namespace" $namespace }}{{ end }}
{{- if not $.existing }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- toYaml $metadata | nindent 2 }}
rules:
  {{- range $.rules }}
  - {{ toJson . }}
  {{- end }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ ternary $kind "ClusterRole" (empty $.existing) }}
  name: {{ $.existing | default $name | toJson }}
subjects:
  - kind: ServiceAccount
    name: {{ $account.name }}
    namespace: {{ $root.Release.Namespace | quote }}
{{- end }}
{{- end -}}
