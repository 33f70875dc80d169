{{- if not .Values.serve.enabled }}
{{- $shards := int .Values.shards }}
apiVersion: batch/v1
kind: CronJob
metadata:
  {{- include "rightsizer.metadata" (list . "report") | nindent 2 }}
spec:
  {{- include "rightsizer.scheduled" (list . .Values.schedule) | nindent 2 }}
      backoffLimit: {{ $shards }}
      {{- if gt $shards 1 }}
      completionMode: Indexed
      completions: {{ $shards }}
      parallelism: {{ $shards }}
      {{- end }}
      template:
        {{- include "rightsizer.pod" (list . "report" "") | nindent 8 }}
          restartPolicy: Never
          {{- include "rightsizer.reportVolumes" . | nindent 10 }}
          containers:
            - name: report
              command: [recommend]
              args:
                {{- include "rightsizer.reportArgs" . | trim | nindent 16 }}
                {{- if gt $shards 1 }}
                - --shard=$(JOB_COMPLETION_INDEX)/{{ $shards }}
                {{- end }}
              {{- include "rightsizer.reportContainer" . | nindent 14 }}
{{- end }}
