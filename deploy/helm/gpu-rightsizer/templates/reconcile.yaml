{{- $automation := include "rightsizer.automation" . | fromJson }}
{{- if $automation.runs }}
{{- $passing := dict "hubs" $automation.hubs "Values" .Values "Release" .Release "Chart" .Chart }}
{{- $notify := .Values.notify | default dict }}
{{- $args := list "reconcile" (print "--lease-namespace=" (include "rightsizer.leaseNamespace" .)) }}
{{- with $automation.model }}{{ $args = append $args (print "--model=" .) }}{{ end }}
{{- if $notify.enabled }}
{{- $args = append $args (print "--repeat-after=" $notify.repeatAfter) }}
{{- range $notify.emailDomains }}{{ $args = append $args (print "--email-domain=" .) }}{{ end }}
{{- end }}
{{- if $automation.confirm }}{{ $args = append $args "--yes" }}{{ end }}
apiVersion: batch/v1
kind: CronJob
metadata:
  {{- set (include "rightsizer.metadata" (list . "reconcile") | fromYaml) "name" (include "rightsizer.reconcileName" .) | toYaml | nindent 2 }}
spec:
  {{- include "rightsizer.scheduled" (list . $automation.schedule) | nindent 2 }}
      # The next pass goes on with what this one leaves open. A retry would only begin more changes.
      backoffLimit: 0
      template:
        {{- /* Messages alone need no more than the report's account. */}}
        {{- include "rightsizer.pod" (list . "reconcile" (ternary "" "-reconcile" (empty $automation.policy.actions))) | nindent 8 }}
          restartPolicy: Never
          {{- include "rightsizer.reportVolumes" $passing | nindent 10 }}
          containers:
            - name: reconcile
              command: [recommend]
              args:
                {{- include "rightsizer.literal" $args | trim | nindent 16 }}
                {{- include "rightsizer.reportArgs" . | trim | nindent 16 }}
              {{- if and $notify.enabled $notify.secret }}
              envFrom:
                - secretRef: {name: {{ toJson $notify.secret }}}
              {{- end }}
              {{- include "rightsizer.reportContainer" $passing | nindent 14 }}
{{- end }}
