{{/* What a container needs to make a report: its flags, its variables and the files that they name. */}}

{{- define "rightsizer.sourceArgs" -}}
{{- $prometheus := .Values.prometheus -}}
{{- $account := "/var/run/secrets/kubernetes.io/serviceaccount" -}}
{{- $files := "/etc/gpu-rightsizer" -}}
{{- $args := list -}}
{{- range include "rightsizer.namespaces" . | fromJsonArray -}}
{{- $args = append $args (print "--namespace=" .) -}}
{{- else -}}
{{- $args = append $args "--all-namespaces" -}}
{{- end -}}
{{- $args = concat $args (list (print "--prometheus-url=" $prometheus.url) "--store=/store") -}}
{{- if $prometheus.tokenSecret.name -}}
{{- $args = append $args (print "--prometheus-token-file=" $files "/prometheus-token") -}}
{{- else if $prometheus.tokenFile -}}
{{- $args = append $args (print "--prometheus-token-file=" $prometheus.tokenFile) -}}
{{- else if include "rightsizer.sendsOwnToken" . -}}
{{- $args = append $args (print "--prometheus-token-file=" $account "/token") -}}
{{- end -}}
{{- with $prometheus.auth -}}{{- $args = append $args (print "--prometheus-auth=" .) -}}{{- end -}}
{{- with $prometheus.region -}}{{- $args = append $args (print "--prometheus-region=" .) -}}{{- end -}}
{{- if or $prometheus.caConfigMap.name $prometheus.caSecret.name -}}
{{- $args = append $args (print "--prometheus-ca-file=" $files "/prometheus-ca.crt") -}}
{{- else if .Values.openshift.monitoring -}}
{{- $args = append $args (print "--prometheus-ca-file=" $account "/service-ca.crt") -}}
{{- end -}}
{{- if $prometheus.clientCertificateSecret -}}
{{- $args = append $args (print "--prometheus-cert-file=" $files "/tls.crt") -}}
{{- $args = append $args (print "--prometheus-key-file=" $files "/tls.key") -}}
{{- end -}}
{{- range $header, $value := $prometheus.headers -}}
{{- $args = append $args (printf "--prometheus-header=%s: %s" $header $value) -}}
{{- end -}}
{{- with $prometheus.clusterLabel -}}{{- $args = append $args (print "--cluster-label=" .) -}}{{- end -}}
{{- include "rightsizer.literal" $args -}}
{{- end -}}

{{- define "rightsizer.reportArgs" -}}
{{- include "rightsizer.sourceArgs" . -}}
{{- include "rightsizer.literal" .Values.extraArgs -}}
{{- end -}}

{{- define "rightsizer.sendsOwnToken" -}}
{{- with .Values.prometheus -}}
{{- $other := or .auth .tokenSecret.name .tokenFile .basicAuthSecret -}}
{{- if or .serviceAccountToken (and $.Values.openshift.monitoring (not $other)) -}}true{{- end -}}
{{- end -}}
{{- end -}}

{{/* Settings that only some commands take as flags are variables, which the others ignore. */}}
{{- define "rightsizer.reportEnv" -}}
{{- $env := list -}}
{{- $settings := dict "WINDOW" .Values.window "RETENTION" .Values.store.retention -}}
{{- if include "rightsizer.settings" . -}}{{- $_ := set $settings "CONFIG" "/etc/gpu-rightsizer/settings.toml" -}}{{- end -}}
{{- if .Values.prices -}}{{- $_ := set $settings "PRICES" "/etc/gpu-rightsizer/prices.toml" -}}{{- end -}}
{{- range $name, $value := $settings -}}
{{- if $value -}}{{- $env = append $env (dict "name" (print "GPU_RIGHTSIZER_" $name) "value" $value) -}}{{- end -}}
{{- end -}}
{{- with $secret := .Values.prometheus.basicAuthSecret -}}
{{- range $key := list "username" "password" -}}
{{- $source := dict "secretKeyRef" (dict "name" $secret "key" $key) -}}
{{- $env = append $env (dict "name" (print "GPU_RIGHTSIZER_PROMETHEUS_" (upper $key)) "valueFrom" $source) -}}
{{- end -}}
{{- end -}}
{{- if gt (int .Values.shards) 1 -}}
{{- /* Tells the shards of one Job from those of the next. */ -}}
{{- $job := dict "fieldRef" (dict "fieldPath" "metadata.labels['batch.kubernetes.io/controller-uid']") -}}
{{- $env = append $env (dict "name" "GPU_RIGHTSIZER_SHARD_RUN" "valueFrom" $job) -}}
{{- end -}}
{{- with concat $env .Values.extraEnv -}}
env:
  {{- toYaml . | nindent 2 }}
{{- end -}}
{{- end -}}

{{/* Only the pod of `serve` sets .serving, and so gets the secrets that guard its port. Only a pass sets .hubs. */}}
{{- define "rightsizer.reportFiles" -}}
{{- with .Values.prometheus -}}
{{- if .tokenSecret.name }}
- secret: {name: {{ toJson .tokenSecret.name }}, items: [{key: {{ toJson .tokenSecret.key }}, path: prometheus-token}]}
{{- end }}
{{- range $kind, $ca := dict "configMap" .caConfigMap "secret" .caSecret }}
{{- if $ca.name }}
- {{ $kind }}: {name: {{ toJson $ca.name }}, items: [{key: {{ toJson $ca.key }}, path: prometheus-ca.crt}]}
{{- end }}
{{- end }}
{{- with .clientCertificateSecret }}
- secret: {name: {{ toJson . }}, items: [{key: tls.crt, path: tls.crt}, {key: tls.key, path: tls.key}]}
{{- end }}
{{- end }}
{{- if .serving }}
- secret:
    name: {{ include "rightsizer.name" . }}-serve-access
    items: [{key: token, path: metrics-token}, {key: tls.crt, path: serve.crt}, {key: tls.key, path: serve.key}]
{{- if .Values.serve.reportTokenSecret.name }}
{{- with .Values.serve.reportTokenSecret }}
- secret: {name: {{ toJson .name }}, items: [{key: {{ toJson .key }}, path: report-token}]}
{{- end }}
{{- end }}
{{- end }}
{{- range .hubs }}
- secret:
    name: {{ toJson .tokenSecret.name }}
    items: [{key: {{ .tokenSecret.key | default "token" | toJson }}, path: hub-token-{{ .namespace }}}]
{{- if (.caConfigMap).name }}
- configMap:
    name: {{ toJson .caConfigMap.name }}
    items: [{key: {{ .caConfigMap.key | default "ca.crt" | toJson }}, path: hub-ca-{{ .namespace }}}]
{{- end }}
{{- end }}
{{- if or (include "rightsizer.settings" .) .Values.prices }}
- configMap: {name: {{ include "rightsizer.name" . }}-settings}
{{- end }}
{{- end -}}

{{- define "rightsizer.reportVolumes" -}}
volumes:
  {{- include "rightsizer.volumes" . | nindent 2 }}
  {{- with include "rightsizer.reportFiles" . | trim }}
  - name: files
    projected:
      sources:
        {{- . | nindent 8 }}
  {{- end }}
{{- end -}}

{{- define "rightsizer.reportContainer" -}}
{{ include "rightsizer.image" . }}
{{- with include "rightsizer.reportEnv" . }}
{{ . }}
{{- end }}
resources:
  {{- toYaml .Values.resources | nindent 2 }}
volumeMounts:
  - {name: store, mountPath: /store}
  - {name: tmp, mountPath: /tmp}
  {{- if include "rightsizer.reportFiles" . | trim }}
  - {name: files, mountPath: /etc/gpu-rightsizer, readOnly: true}
  {{- end }}
{{- end -}}
