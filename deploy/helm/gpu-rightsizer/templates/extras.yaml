{{- with .Values.extras.schedule }}
apiVersion: batch/v1
kind: CronJob
metadata:
  {{- include "rightsizer.metadata" (list $ "extras") | nindent 2 }}
spec:
  {{- include "rightsizer.scheduled" (list $ .) | nindent 2 }}
      backoffLimit: 0
      template:
        {{- include "rightsizer.pod" (list $ "extras" "") | nindent 8 }}
          restartPolicy: Never
          {{- include "rightsizer.reportVolumes" $ | nindent 10 }}
          # Side by side, so that the doctor's result is kept even when the others fail.
          containers:
            - name: doctor
              command: [recommend]
              args:
                - doctor
                {{- include "rightsizer.sourceArgs" $ | trim | nindent 16 }}
              {{- include "rightsizer.reportContainer" $ | nindent 14 }}
            - name: backtest
              command: [recommend]
              args:
                - backtest
                {{- include "rightsizer.reportArgs" $ | trim | nindent 16 }}
              {{- include "rightsizer.reportContainer" $ | nindent 14 }}
            {{- if $.Values.rbac.clusterWide }}
            - name: plan
              command:
                - sh
                - -c
                - recommend "$@" > /tmp/report.json && exec recommend plan --report=/tmp/report.json --store=/store
                - sh
              args:
                - --output=json
                {{- include "rightsizer.reportArgs" $ | trim | nindent 16 }}
              {{- include "rightsizer.reportContainer" $ | nindent 14 }}
            {{- end }}
{{- end }}
