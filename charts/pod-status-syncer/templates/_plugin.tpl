{{/*
The plugin's settings, which `plugin values` reads from the Deployment. Every key is there, with "" for no value,
because `helm upgrade --reuse-values` would keep the old value of a key that is left out.
*/}}
{{- define "syncer.fallback" -}}
{{- $v := .Values -}}
{{- $config := dict
  "hostQps" (int $v.hostQps)
  "hostBurst" (int $v.hostBurst)
  "logLevel" $v.logLevel
  "logFormat" $v.logFormat
  "controlPlane" (dict "selector" $v.controlPlane.selector)
-}}
{{- dict "enabled" (dig "enabled" true (default dict $v.fallback)) "config" $config | toJson -}}
{{- end -}}

{{/*
vcluster's workload, as YAML. `handover` is "fallback", "plugin" or "stock". `version` is that of vcluster's chart.
Both are missing if the workload cannot be seen.
*/}}
{{- define "syncer.workload" -}}
{{- $workload := default (include "syncer.vcluster" .) .Values.controlPlane.workload | base -}}
{{- $found := dict -}}
{{- /* A lookup that is forbidden fails the release. Whoever grants our Role may read these. */ -}}
{{- range $kind := ternary (list "StatefulSet" "Deployment") list .Values.rbac.create -}}
{{- with lookup "apps/v1" $kind (include "syncer.home" $) $workload -}}
{{- $_ := set $found "handover" "stock" -}}
{{- $_ := set $found "version" (dig "metadata" "labels" "chart" "" . | trimPrefix "vcluster-" | replace "_" "+") -}}
{{- range .spec.template.spec.initContainers -}}
{{- if eq .name "pod-status-syncer" -}}
{{- $_ := set $found "handover" (ternary "fallback" "plugin" (has "--fallback" (default list .args))) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- toYaml $found -}}
{{- end -}}
