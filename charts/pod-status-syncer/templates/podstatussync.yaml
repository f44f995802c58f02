{{- /*
helm --wait would wait for this object to be Ready, which it is not before the hand-over or in a dry run.
Helm does not wait for hooks. So one creates it if it is absent, and another removes it with the release.
An object of format 1 is an ordinary part of its release and must stay so, or Helm would delete it.
*/ -}}
{{- if and .Values.statusResource.enabled .Values.statusResource.create }}
{{- $name := include "syncer.statusResource" . }}
{{- $home := include "syncer.home" . }}
{{- $found := lookup "pod-status-syncer.dev/v1alpha1" "PodStatusSync" $home $name }}
{{- $delete := dict "helm.sh/hook" "post-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
{{- $create := dict "helm.sh/hook" "pre-install,pre-upgrade" "helm.sh/hook-delete-policy" "hook-failed" }}
{{- $objects := ternary (list $create $delete) (list $delete) (empty $found) }}
{{- if eq (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $found) .Release.Name }}
{{- $objects = list dict }}
{{- end }}
{{- range $annotations := $objects }}
---
apiVersion: pod-status-syncer.dev/v1alpha1
kind: PodStatusSync
metadata:
  name: {{ $name | quote }}
  namespace: {{ $home | quote }}
  labels:
    {{- include "syncer.labels" $ | nindent 4 }}
  {{- with $annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec: {}
{{- end }}
{{- end }}
