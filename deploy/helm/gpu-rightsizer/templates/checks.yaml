{{- /* Values that are each valid, but cannot work together. */ -}}
{{- $prometheus := .Values.prometheus -}}
{{- if not $prometheus.url -}}
{{- fail "prometheus.url is required. Pass --set prometheus.url=URL; no address is assumed." -}}
{{- end -}}
{{- if gt (list $prometheus.auth $prometheus.tokenSecret.name $prometheus.tokenFile $prometheus.serviceAccountToken $prometheus.basicAuthSecret | compact | len) 1 -}}
{{- fail "Set only one of prometheus.auth, tokenSecret, tokenFile, serviceAccountToken and basicAuthSecret." -}}
{{- end -}}
{{- if and $prometheus.caConfigMap.name $prometheus.caSecret.name -}}
{{- fail "Set only one of prometheus.caConfigMap and prometheus.caSecret." -}}
{{- end -}}
{{- if and (include "rightsizer.sendsOwnToken" .) (not (hasPrefix "https://" $prometheus.url)) -}}
{{- fail "The pod's own token is sent only over TLS. Give prometheus.url as https://..." -}}
{{- end -}}
{{- if and (.Values.notify).enabled (.Values.notify).confirm (not (.Values.notify).secret) -}}
{{- fail "notify.confirm needs notify.secret, a Secret that holds the URL to send to." -}}
{{- end -}}
{{- if .Values.store.retention -}}
{{- $window := .Values.window | default "15d" -}}
{{- $units := dict "s" 1 "m" 60 "h" 3600 "d" 86400 "w" 604800 -}}
{{- $seconds := dict "retention" 0.0 "window" 0.0 -}}
{{- range $name, $length := dict "retention" .Values.store.retention "window" $window -}}
{{- range regexFindAll "[0-9.]+[smhdw]" $length -1 -}}
{{- $_ := set $seconds $name (addf (get $seconds $name) (mulf (regexFind "[0-9.]+" .) (get $units (regexFind "[smhdw]" .)))) -}}
{{- end -}}
{{- end -}}
{{- if lt $seconds.retention (maxf $seconds.window 86400) -}}
{{- fail (printf "store.retention is %s, which would remove history in use. Give at least 1d, and no less than the window of %s." .Values.store.retention $window) -}}
{{- end -}}
{{- end -}}
{{- if and $prometheus.auth (not (hasPrefix "https://" $prometheus.url)) -}}
{{- fail "Cloud credentials are sent only over TLS. Give prometheus.url as https://..." -}}
{{- end -}}
{{- if gt (int .Values.shards) 1 -}}
{{- if .Values.serve.enabled -}}
{{- fail "shards are for the CronJob. Set shards=1, or serve.enabled=false." -}}
{{- else if ne .Values.store.accessMode "ReadWriteMany" -}}
{{- fail "shards share the store across nodes. Set store.accessMode=ReadWriteMany, with a storageClass that offers it." -}}
{{- end -}}
{{- end -}}
{{- if and (or .Values.serve.serviceMonitor.enabled .Values.serve.alerts.enabled) (not .Values.serve.enabled) -}}
{{- fail "The ServiceMonitor and the alerts need the metrics of serve. Set serve.enabled=true." -}}
{{- end -}}
{{- if and (or .Values.applier.schedule .Values.applier.confirm) (not .Values.applier.enabled) -}}
{{- fail "applier.schedule and applier.confirm need the applier's rights. Set applier.enabled=true." -}}
{{- end -}}
{{- if and (.Values.reclaim).confirm (not (.Values.reclaim).enabled) -}}
{{- fail "reclaim.confirm needs reclaim's rights. Set reclaim.enabled=true." -}}
{{- end -}}
{{- $own := .Values.automation | default dict -}}
{{- $automation := include "rightsizer.automation" . | fromJson -}}
{{- if regexMatch `(?m)^[ \t]*\[{0,2}[ \t]*["']?(automation|jupyterhubs)["']?[ \t]*[].=]` .Values.config -}}
{{- fail "config holds [automation] or [[jupyterhubs]], but the chart grants rights and mounts tokens by its own values. Move those tables to the value automation, as in docs/running-in-a-cluster.md." -}}
{{- end -}}
{{- if and $automation.runs (regexMatch `"(--config[="]|GPU_RIGHTSIZER_CONFIG")` (list .Values.extraArgs .Values.extraEnv | toJson)) -}}
{{- fail "extraArgs or extraEnv names another settings file, which would replace the policy of the passes. Give its text with --set-file config=FILE." -}}
{{- end -}}
{{- range $older := list (list "reclaim.enabled" "stop-idle" (.Values.reclaim).enabled) (list "applier.schedule" "resize" .Values.applier.schedule) -}}
{{- $action := index $older 1 -}}
{{- if and (last $older) (has $action ($own.actions | default list)) -}}
{{- fail (printf "%s and automation.actions both turn on %s, each with its own confirm. Keep only one." (first $older) $action) -}}
{{- else if and (last $older) $own.namespaces -}}
{{- fail (printf "%s acts only on what is annotated, and automation.namespaces would widen that. Add %s to automation.actions in its place." (first $older) $action) -}}
{{- end -}}
{{- end -}}
{{- if and ($own.alerts).enabled (not $automation.policy.actions) -}}
{{- fail "automation.alerts watches the passes, but no action is on. Set automation.actions." -}}
{{- end -}}
{{- $scope := include "rightsizer.namespaces" . | fromJsonArray -}}
{{- if and $scope (has "repartition" $automation.policy.actions) -}}
{{- fail "A node's layout concerns every namespace. Leave namespaces empty and rbac.clusterWide true, or take repartition out of automation.actions. automation.namespaces says whose workloads may move." -}}
{{- end -}}
{{- $seen := list -}}
{{- range $automation.hubs -}}
{{- if and $scope (not (has .namespace $scope)) -}}
{{- fail (printf "The hub in %s is outside the release's namespaces. Add it to namespaces, or remove it from automation.jupyterhubs." .namespace) -}}
{{- else if has .namespace $seen -}}
{{- fail (printf "automation.jupyterhubs names %s twice. Give one hub for each namespace." .namespace) -}}
{{- end -}}
{{- $seen = append $seen .namespace -}}
{{- end -}}
{{- if and .Values.dashboard.enabled .Values.dashboard.loginProxy.enabled -}}
{{- if not (or .Values.dashboard.loginProxy.secret .Values.dashboard.loginProxy.args) -}}
{{- fail "The login proxy has no provider or credentials. Set dashboard.loginProxy.secret and dashboard.loginProxy.args, as in docs/running-in-a-cluster.md." -}}
{{- else if not .Values.dashboard.hosts -}}
{{- fail "Behind the login proxy, pages stay blank under a name that the dashboard does not know. Set dashboard.hosts to the names that browsers use." -}}
{{- end -}}
{{- end -}}
{{- if not .Values.rbac.clusterWide -}}
{{- if .Values.mig.enabled -}}
{{- fail "MIG layouts are set on nodes. Set rbac.clusterWide=true, or mig.enabled=false." -}}
{{- else if eq .Values.openshift.monitoring "cluster" -}}
{{- fail "Port 9091 needs a cluster-wide role. Set openshift.monitoring=tenancy and use port 9092." -}}
{{- end -}}
{{- end -}}
