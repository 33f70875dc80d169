{{- $rules := .Files.Get "rules.yaml" | fromYaml }}
{{- $scope := include "rightsizer.namespaces" . | fromJsonArray }}
{{- $rbac := .Values.rbac }}
{{- $grants := list }}

{{- /* Whoever makes a report. */}}
{{- range $account := compact (list "report" (ternary "applier" "" (not (empty .Values.applier.schedule))) (ternary "reclaim" "" .Values.reclaim.enabled)) }}
{{- $read := concat $rules.read $rbac.extraRules (ternary $rules.tenancy list (eq $.Values.openshift.monitoring "tenancy")) }}
{{- $grants = append $grants (dict "account" $account "purpose" (ternary "read" "existing" (empty $rbac.existingClusterRole)) "namespaces" $scope "rules" $read "existing" $rbac.existingClusterRole) }}
{{- if $rbac.clusterWide }}
{{- $wide := concat $rules.readCluster (ternary $rules.findNamespaces list (empty $scope)) }}
{{- $grants = append $grants (dict "account" $account "purpose" "read-cluster" "rules" $wide) }}
{{- end }}
{{- if eq $.Values.openshift.monitoring "cluster" }}
{{- $grants = append $grants (dict "account" $account "purpose" "monitoring" "existing" "cluster-monitoring-view") }}
{{- end }}
{{- end }}

{{- if and .Values.dashboard.enabled .Values.dashboard.loginProxy.enabled }}
{{- if $rbac.clusterWide }}
{{- $grants = append $grants (dict "account" "dashboard" "purpose" "review" "rules" $rules.review) }}
{{- else }}
{{- $grants = append $grants (dict "account" "dashboard" "purpose" "review" "namespaces" $scope "rules" $rules.reviewLocally) }}
{{- end }}
{{- end }}

{{- if .Values.applier.enabled }}
{{- $grants = append $grants (dict "account" "applier" "purpose" "workloads" "namespaces" $scope "rules" $rules.workloads) }}
{{- if $rbac.clusterWide }}
{{- $grants = append $grants (dict "account" "applier" "purpose" "room" "rules" $rules.room) }}
{{- end }}
{{- end }}

{{- if .Values.reclaim.enabled }}
{{- $grants = append $grants (dict "account" "reclaim" "purpose" "stop" "namespaces" $scope "rules" (concat $rules.stop .Values.reclaim.extraRules)) }}
{{- end }}

{{- if .Values.mig.enabled }}
{{- $grants = append $grants (dict "account" "mig" "purpose" "layouts" "rules" (concat $rules.workloads $rules.room $rules.layouts)) }}
{{- $grants = append $grants (dict "account" "mig" "purpose" "operator" "namespaces" (list .Values.mig.operatorNamespace) "rules" $rules.operator) }}
{{- end }}

{{- /* Whoever changes anything. */}}
{{- $acting := dict "applier" .Values.applier.enabled "reclaim" .Values.reclaim.enabled "mig" .Values.mig.enabled }}
{{- range $account, $wanted := $acting }}
{{- if $wanted }}
{{- $grants = append $grants (dict "account" $account "purpose" "lease" "namespaces" (list (include "rightsizer.leaseNamespace" $)) "rules" $rules.lease) }}
{{- if $rbac.clusterWide }}
{{- $grants = append $grants (dict "account" $account "purpose" "budget" "rules" $rules.budget) }}
{{- end }}
{{- end }}
{{- end }}

{{- range $account, $wanted := merge (dict "report" true) $acting }}
{{- if $wanted }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "rightsizer.metadata" (list $ $account) | nindent 2 }}
  {{- if and $.Values.prometheus.serviceAccountAnnotations (has $account (list "report" "reclaim" "applier")) }}
  annotations:
    {{- toYaml $.Values.prometheus.serviceAccountAnnotations | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
{{- if $rbac.create }}
{{- range $grants }}
{{- include "rightsizer.grant" (set . "root" $) }}
{{- end }}
{{- end }}
