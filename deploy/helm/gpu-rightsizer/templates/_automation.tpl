{{/*
What the passes are to do, as JSON, from `automation` and from the values `applier`, `reclaim` and `notify`.
  runs     whether there are passes at all
  confirm  whether anything is for real
  policy   the table [automation], with its keys spelt as in the values
It holds the defaults too, since `helm upgrade --reuse-values` from an older release brings none.
*/}}
{{- define "rightsizer.automation" -}}
{{- $own := .Values.automation | default dict -}}
{{- $policy := omit $own "confirm" "schedule" "model" "jupyterhubs" "extraRules" "alerts" -}}
{{- $actions := $own.actions | default list -}}
{{- $dry := ternary ($own.dryRun | default list) $actions (eq $own.confirm true) -}}
{{- $windows := $own.windows | default list -}}
{{- $model := $own.model -}}
{{- $rules := $own.extraRules | default list -}}
{{- $implied := dict "timeZone" .Values.timeZone -}}
{{- $older := dict -}}

{{- with .Values.reclaim -}}
{{- if .enabled -}}
{{- $_ := set $older "stop-idle" . -}}
{{- $_ := merge $implied (pick . "grace" "warnByEvent" "maxChanges") (dict "stopGitops" .allowGitops) -}}
{{- $rules = concat $rules (.extraRules | default list) -}}
{{- end -}}
{{- end -}}
{{- with .Values.applier -}}
{{- if .schedule -}}
{{- $_ := set $older "resize" . -}}
{{- $_ := merge $implied (dict "restartAnnotated" true "undoRegressed" (eq .undoRegressed true)) -}}
{{- /* One limit serves both, and the applier's is 10. */ -}}
{{- $_ := set $implied "maxChanges" (min 10 ($implied.maxChanges | default 10)) -}}
{{- $model = $model | default .model -}}
{{- end -}}
{{- end -}}
{{- range $action, $values := $older -}}
{{- $actions = append $actions $action -}}
{{- if and $values.confirm (not (has $action ($own.dryRun | default list))) -}}
{{- $windows = append $windows (dict "schedule" $values.schedule "actions" (list $action)) -}}
{{- else -}}
{{- /* With no window, so that the log of any pass shows it. */ -}}
{{- $dry = append $dry $action -}}
{{- end -}}
{{- end -}}

{{- $notify := .Values.notify | default dict -}}
{{- if not (and $notify.enabled $notify.confirm) -}}{{- $dry = append $dry "notify" -}}{{- end -}}
{{- $confirm := false -}}
{{- range append $actions "notify" -}}{{- $confirm = or $confirm (not (has . $dry)) -}}{{- end -}}
{{- if has "repartition" $actions -}}{{- $_ := set $implied "operatorNamespace" .Values.mig.operatorNamespace -}}{{- end -}}
{{- range $key, $value := $implied -}}
{{- if not (hasKey $policy $key) -}}{{- $_ := set $policy $key $value -}}{{- end -}}
{{- end -}}
{{- range $key, $value := dict "actions" $actions "dryRun" (uniq $dry) "windows" $windows -}}
{{- $_ := set $policy $key $value -}}
{{- end -}}

{{- $hubs := list -}}
{{- if has "stop-idle" $actions -}}{{- $hubs = $own.jupyterhubs | default list -}}{{- end -}}
{{- $schedule := ternary .Values.schedule ($own.schedule | default "*/10 * * * *") (empty $actions) -}}
{{- $runs := or $actions $notify.enabled | empty | not -}}
{{- dict "runs" $runs "confirm" $confirm "schedule" $schedule "model" $model "policy" $policy "hubs" $hubs "extraRules" $rules | toJson -}}
{{- end -}}

{{/* The text of the settings file. In JSON a text, a whole number, a switch and a list of them are TOML too. */}}
{{- define "rightsizer.settings" -}}
{{- $automation := include "rightsizer.automation" . | fromJson -}}
{{- .Values.config -}}
{{- if $automation.runs }}

[automation]
{{- range $key, $value := omit $automation.policy "windows" }}
{{- if not (kindIs "invalid" $value) }}
{{ snakecase $key }} = {{ toJson $value }}
{{- end }}
{{- end }}
{{- range $automation.policy.windows }}

[[automation.windows]]
{{- range $key, $value := . }}
{{ $key }} = {{ toJson $value }}
{{- end }}
{{- end }}
{{- range $automation.hubs }}

[[jupyterhubs]]
namespace = {{ toJson .namespace }}
url = {{ toJson .url }}
token_file = "/etc/gpu-rightsizer/hub-token-{{ .namespace }}"
{{- if (.caConfigMap).name }}
ca_file = "/etc/gpu-rightsizer/hub-ca-{{ .namespace }}"
{{- end }}
{{- with .publicUrl }}
public_url = {{ toJson . }}
{{- end }}
{{- end }}
{{ end -}}
{{- end -}}

{{/* A CronJob's name may have only 52 characters. */}}
{{- define "rightsizer.reconcileName" -}}
{{- printf "%s-reconcile" (include "rightsizer.name" .) | trunc 52 -}}
{{- end -}}
