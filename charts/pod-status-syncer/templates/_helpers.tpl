{{/* `helm upgrade --reuse-values` gives no default to a value that an older chart lacked, so such a value can be nil. */}}

{{- define "syncer.name" -}}
{{- default .Chart.Name .Values.nameOverride | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{- define "syncer.fullname" -}}
{{- $name := include "syncer.name" . -}}
{{- $full := ternary .Release.Name (printf "%s-%s" .Release.Name $name) (contains $name .Release.Name) -}}
{{- default $full .Values.fullnameOverride | trunc 58 | trimSuffix "-" -}}
{{- end -}}

{{- define "syncer.vcluster" -}}
{{- /* Two releases in one namespace cannot have the same name. */ -}}
{{- if and .Chart.IsRoot (not .Values.vcluster.name) (not (include "syncer.apart" .)) -}}
{{- fail "set vcluster.name to the name of the vcluster's Helm release, as in --set vcluster.name=demo" -}}
{{- end -}}
{{- default .Release.Name .Values.vcluster.name -}}
{{- end -}}

{{/* vcluster's namespace, which also has the Lease and the PodStatusSync. */}}
{{- define "syncer.home" -}}
{{- default .Release.Namespace .Values.vcluster.namespace -}}
{{- end -}}

{{/* Not empty if this release is in another namespace. */}}
{{- define "syncer.apart" -}}
{{- if ne (include "syncer.home" .) .Release.Namespace }}true{{ end -}}
{{- end -}}

{{- define "syncer.secret" -}}
{{- default (printf "vc-%s" (include "syncer.vcluster" .)) .Values.vcluster.kubeconfig.secretName -}}
{{- end -}}

{{/*
Tenant pods share this namespace and keep their labels, except that vcluster rewrites the key
"release". So every selector has it, with a value that vcluster's own selectors do not match.
*/}}
{{- define "syncer.releaseLabels" -}}
app.kubernetes.io/name: {{ include "syncer.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
release: {{ printf "%s-syncer" (include "syncer.vcluster" .) | quote }}
{{- end -}}

{{- define "syncer.selectorLabels" -}}
{{ include "syncer.releaseLabels" . }}
app.kubernetes.io/component: daemon
{{- end -}}

{{- define "syncer.ownLabels" -}}
{{ include "syncer.releaseLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end -}}

{{/* The chart's own labels win, since selectors and `check` rely on them. */}}
{{- define "syncer.labels" -}}
{{- merge (include "syncer.ownLabels" . | fromYaml) (default dict .Values.commonLabels) | toYaml -}}
{{- end -}}

{{/* Takes (list root component). */}}
{{- define "syncer.podLabels" -}}
{{- $root := index . 0 -}}
{{- $component := dict "app.kubernetes.io/component" (index . 1) -}}
{{- merge $component (include "syncer.ownLabels" $root | fromYaml) $root.Values.podLabels (default dict $root.Values.commonLabels) | toYaml -}}
{{- end -}}

{{- define "syncer.metadata" -}}
name: {{ include "syncer.fullname" . | quote }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "syncer.labels" . | nindent 2 }}
{{- end -}}

{{/* Takes (list root labels). Here the user's labels win, since Prometheus often selects on "release". */}}
{{- define "syncer.monitoringMetadata" -}}
{{- $root := index . 0 -}}
{{- merge (dict "labels" (merge (dict) (index . 1) (default dict $root.Values.commonLabels))) (include "syncer.metadata" $root | fromYaml) | toYaml -}}
{{- end -}}

{{- define "syncer.serviceAccount" -}}
{{- default (ternary (include "syncer.fullname" .) "default" .Values.serviceAccount.create) .Values.serviceAccount.name -}}
{{- end -}}

{{- define "syncer.statusResource" -}}
{{- default (include "syncer.fullname" .) .Values.statusResource.name -}}
{{- end -}}

{{/* global.imageRegistry takes the place of the repository's own registry, if that has one. */}}
{{- define "syncer.image" -}}
{{- $repository := .Values.image.repository -}}
{{- with (.Values.global).imageRegistry -}}
{{- $repository = printf "%s/%s" (trimSuffix "/" .) (regexReplaceAll "^(localhost|[^/]*[.:][^/]*)/" $repository "") -}}
{{- end -}}
{{- with .Values.image -}}
{{- $repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ default $.Chart.AppVersion .tag }}{{ end -}}
{{- end -}}
{{- end -}}
