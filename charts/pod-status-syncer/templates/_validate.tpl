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

{{/*
Without a vcluster the daemon's pod would never start, and helm --wait would only time out. A lookup that is forbidden
fails the release, but whoever grants our Role may read these. With no cluster to ask, a lookup gives an empty map.
*/}}
{{- define "syncer.validateVcluster" -}}
{{- $name := include "syncer.vcluster" . -}}
{{- $home := include "syncer.home" . -}}
{{- $workloads := lookup "apps/v1" "Deployment" $home "" -}}
{{- if and $workloads (not (lookup "v1" "Secret" $home (include "syncer.secret" .))) -}}
{{- $names := list -}}
{{- range concat (default list $workloads.items) (default list (lookup "apps/v1" "StatefulSet" $home "").items) -}}
{{- if eq (dig "metadata" "labels" "app" "" .) "vcluster" -}}
{{- $names = append $names (dig "metadata" "labels" "release" "" .) -}}
{{- end -}}
{{- end -}}
{{- if not $names -}}
{{- fail (printf "the namespace %s has no vcluster; correct -n or vcluster.namespace (`pod-status-syncer list -A` shows all), or set waitForControlPlane=true if the vcluster is yet to come" $home) -}}
{{- else if not (has $name $names) -}}
{{- fail (printf "the namespace %s has no vcluster %s; set vcluster.name to one of: %s" $home $name (join ", " $names)) -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{/* The checks that the schema cannot make, or cannot give a reason for. */}}
{{- define "syncer.validate" -}}
{{- $v := .Values -}}
{{- include "syncer.validateDuration" (list "refreshInterval" $v.refreshInterval) -}}
{{- include "syncer.validateDuration" (list "test.timeout" $v.test.timeout) -}}

{{- if and .Release.IsInstall .Chart.IsRoot $v.rbac.create (not $v.waitForControlPlane) -}}
{{- include "syncer.validateVcluster" . -}}
{{- end -}}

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
