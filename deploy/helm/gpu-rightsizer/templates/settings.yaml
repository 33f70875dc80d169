{{- $settings := include "rightsizer.settings" . }}
{{- if or $settings .Values.prices }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "rightsizer.metadata" (list . "settings") | nindent 2 }}
data:
  settings.toml: {{ toJson $settings }}
  prices.toml: {{ toJson .Values.prices }}
{{- end }}
