{{/* Takes (list name duration). The schema has checked the spelling, and the range is the daemon's. */}}
{{- define "syncer.validateDuration" -}}
{{- $milliseconds := 0.0 -}}
{{- range regexFindAll "[0-9.]+[a-z]+" (index . 1) -1 -}}
{{- $unit := get (dict "ms" 1 "s" 1000 "m" 60000 "h" 3600000) (regexFind "[a-z]+" .) -}}
{{- $milliseconds = addf $milliseconds (mulf (regexFind "[0-9.]+" .) $unit) -}}
{{- end -}}
{{- if or (lt $milliseconds 10.0) (gt $milliseconds 604800000.0) -}}
{{- fail (printf "%s is %s; write a duration from 10ms to 168h" (index . 0) (index . 1)) -}}
{{- end -}}
{{- end -}}

{{/* The checks that the schema cannot make, or cannot give a reason for. */}}
{{- define "syncer.validate" -}}
{{- $v := .Values -}}
{{- include "syncer.validateDuration" (list "refreshInterval" $v.refreshInterval) -}}
{{- include "syncer.validateDuration" (list "test.timeout" $v.test.timeout) -}}

{{- if and (gt (int $v.replicaCount) 1) $v.soleWriter (not $v.leaderElect) -}}
{{- fail "several sole writers need leaderElect=true; or set replicaCount=1" -}}
{{- end -}}

{{- if regexMatch "[:@]" (base $v.image.repository) -}}
{{- fail "image.repository ends in a tag or a digest; move that to image.tag or image.digest" -}}
{{- end -}}

{{- $builtIn := list "Ready" "ContainersReady" "Initialized" "PodScheduled" "PodReadyToStartContainers" "PodResizePending"
  "PodResizeInProgress" "PodResizePreemptionDisabled" "AllContainersRestarting" "DisruptionTarget" -}}
{{- range $rule, $types := pick $v "reservedConditions" "tenantConditions" -}}
{{- range $types -}}
{{- if has . $builtIn -}}
{{- fail (printf "%s has %s, which is a condition of Kubernetes' own, and no rule applies to those; list only custom types" $rule .) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- end -}}
