{{- if or .Values.config .Values.prices }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "rightsizer.metadata" (list . "settings") | nindent 2 }}
data:
  settings.toml: {{ toJson .Values.config }}
  prices.toml: {{ toJson .Values.prices }}
{{- end }}
