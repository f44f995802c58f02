{{- define "syncer.name" -}}
{{- default .Chart.Name .Values.nameOverride | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{- define "syncer.fullname" -}}
{{- $name := include "syncer.name" . -}}
{{- $full := ternary .Release.Name (printf "%s-%s" .Release.Name $name) (contains $name .Release.Name) -}}
{{- default $full .Values.fullnameOverride | trunc 58 | trimSuffix "-" -}}
{{- end -}}

{{- define "syncer.vcluster" -}}
{{- required "set vcluster.name to the name of the vcluster's Helm release, as in --set vcluster.name=demo" .Values.vcluster.name -}}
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

{{- define "syncer.labels" -}}
{{ include "syncer.releaseLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end -}}

{{/* Takes (list root extraLabels). The extra labels win: Prometheus often selects on "release". */}}
{{- define "syncer.metadata" -}}
{{- $root := index . 0 -}}
name: {{ include "syncer.fullname" $root | quote }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- merge (dict) (index . 1) (include "syncer.labels" $root | fromYaml) | toYaml | nindent 2 }}
{{- end -}}

{{- define "syncer.serviceAccount" -}}
{{- default (ternary (include "syncer.fullname" .) "default" .Values.serviceAccount.create) .Values.serviceAccount.name -}}
{{- end -}}

{{- define "syncer.statusResource" -}}
{{- default (include "syncer.fullname" .) .Values.statusResource.name -}}
{{- end -}}

{{- define "syncer.image" -}}
{{- with .Values.image -}}
{{- .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ default $.Chart.AppVersion .tag }}{{ end -}}
{{- end -}}
{{- end -}}
