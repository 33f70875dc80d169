{{- $webhook := .Values.webhook | default dict }}
{{- if $webhook.enabled }}
{{- if eq $webhook.certificate.from "cert-manager" }}
{{- $name := printf "%s-webhook" (include "rightsizer.name" .) }}
{{- if not $webhook.certificate.issuerRef }}
# A CA that outlives the certificates it signs, so that a renewal does not change what the API server trusts.
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "rightsizer.metadata" (list . "webhook-root") | nindent 2 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "rightsizer.metadata" (list . "webhook-ca") | nindent 2 }}
spec:
  isCA: true
  commonName: {{ $name }}-ca
  duration: 87600h
  secretName: {{ $name }}-ca
  issuerRef: {name: {{ $name }}-root}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "rightsizer.metadata" (list . "webhook-ca") | nindent 2 }}
spec:
  ca: {secretName: {{ $name }}-ca}
{{- end }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "rightsizer.metadata" (list . "webhook") | nindent 2 }}
spec:
  dnsNames: [{{ $name }}.{{ .Release.Namespace }}.svc]
  secretName: {{ $name }}-tls
  issuerRef: {{ $webhook.certificate.issuerRef | default (dict "name" (print $name "-ca")) | toJson }}
{{- end }}
{{- end }}
