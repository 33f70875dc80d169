{{- $rules := .Files.Get "rules.yaml" | fromYaml }}
{{- $scope := include "rightsizer.namespaces" . | fromJsonArray }}
{{- $rbac := .Values.rbac }}
{{- $automation := include "rightsizer.automation" . | fromJson }}
{{- $actions := $automation.policy.actions }}
{{- $grants := list }}

{{- /* Whoever makes a report. */}}
{{- range $account := ternary (list "report") (list "report" "reconcile") (empty $actions) }}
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

{{- /* Whoever changes anything, by what it may do. The passes run as reconcile; the others are for people. */}}
{{- $acting := dict }}
{{- if $actions }}{{ $_ := set $acting "reconcile" $actions }}{{ end }}
{{- if .Values.applier.enabled }}{{ $_ := set $acting "applier" (list "resize") }}{{ end }}
{{- if .Values.mig.enabled }}{{ $_ := set $acting "mig" (list "repartition") }}{{ end }}
{{- range $account, $may := $acting }}
{{- if has "publish" $may }}
{{- $grants = append $grants (dict "account" $account "purpose" "publish" "namespaces" $scope "rules" $rules.publish) }}
{{- end }}
{{- if has "stop-idle" $may }}
{{- $grants = append $grants (dict "account" $account "purpose" "stop" "namespaces" $scope "rules" $rules.stop) }}
{{- range $automation.hubs }}
{{- $grants = append $grants (dict "account" $account "purpose" "hub" "namespaces" (list .namespace) "rules" $rules.hub) }}
{{- end }}
{{- end }}
{{- if has "repartition" $may }}
{{- $grants = append $grants (dict "account" $account "purpose" "layouts" "rules" (concat $rules.workloads $rules.room $rules.layouts)) }}
{{- $grants = append $grants (dict "account" $account "purpose" "operator" "namespaces" (list $.Values.mig.operatorNamespace) "rules" $rules.operator) }}
{{- else if has "resize" $may }}
{{- $grants = append $grants (dict "account" $account "purpose" "workloads" "namespaces" $scope "rules" $rules.workloads) }}
{{- if $rbac.clusterWide }}
{{- $grants = append $grants (dict "account" $account "purpose" "room" "rules" $rules.room) }}
{{- end }}
{{- end }}
{{- $grants = append $grants (dict "account" $account "purpose" "lease" "namespaces" (list (include "rightsizer.leaseNamespace" $)) "rules" $rules.lease) }}
{{- if and $rbac.clusterWide (without $may "publish") }}
{{- $grants = append $grants (dict "account" $account "purpose" "budget" "rules" $rules.budget) }}
{{- end }}
{{- end }}
{{- if and $automation.extraRules (without $actions "publish") }}
{{- $grants = append $grants (dict "account" "reconcile" "purpose" "extra" "namespaces" $scope "rules" $automation.extraRules) }}
{{- end }}

{{- range $account := prepend (keys $acting | sortAlpha) "report" }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "rightsizer.metadata" (list $ $account) | nindent 2 }}
  {{- if and $.Values.prometheus.serviceAccountAnnotations (ne $account "mig") }}
  annotations:
    {{- toYaml $.Values.prometheus.serviceAccountAnnotations | nindent 4 }}
  {{- end }}
{{- end }}
{{- if $rbac.create }}
{{- range $grants }}
{{- include "rightsizer.grant" (set . "root" $) }}
{{- end }}
{{- end }}
