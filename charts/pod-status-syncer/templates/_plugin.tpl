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
{{- dict "enabled" (dig "enabled" true (default dict $v.fallback)) "config" $config "ownRelease" .Chart.IsRoot | toJson -}}
{{- end -}}
