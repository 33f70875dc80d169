{{- if .Values.serve.enabled }}
{{- $part := list . "serve" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "rightsizer.metadata" $part | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "rightsizer.selector" $part | nindent 6 }}
  template:
    {{- include "rightsizer.pod" (list . "serve" "") | nindent 4 }}
      {{- include "rightsizer.reportVolumes" . | nindent 6 }}
      containers:
        - name: serve
          command: [recommend]
          args:
            - serve
            {{- $args := list (print "--schedule=" .Values.schedule) (print "--time-zone=" .Values.timeZone) }}
            {{- include "rightsizer.literal" (append $args (print "--address=" .Values.listenAddress)) | trim | nindent 12 }}
            - --port=8080
            - --deadline={{ int64 .Values.deadlineSeconds }}s
            {{- if .Values.serve.reportTokenSecret.name }}
            - --report-token-file=/etc/gpu-rightsizer/report-token
            {{- end }}
            {{- include "rightsizer.reportArgs" . | trim | nindent 12 }}
          ports:
            - {name: http, containerPort: 8080}
          startupProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 3, failureThreshold: 60}
          readinessProbe: {httpGet: {path: /healthz, port: http}, timeoutSeconds: 10}
          livenessProbe: {httpGet: {path: /healthz, port: http}, timeoutSeconds: 10, periodSeconds: 30}
          {{- include "rightsizer.reportContainer" . | nindent 10 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "rightsizer.metadata" $part | nindent 2 }}
spec:
  type: ClusterIP
  selector:
    {{- include "rightsizer.selector" $part | nindent 4 }}
  ports:
    - {name: http, port: 8080, targetPort: http}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "rightsizer.metadata" $part | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "rightsizer.selector" $part | nindent 6 }}
  policyTypes: [Ingress]
  {{- with .Values.networkPolicy.metricsFrom }}
  ingress:
    - ports: [{port: 8080}]
      from: {{ toJson . }}
  {{- end }}
{{- end }}
{{- end }}
