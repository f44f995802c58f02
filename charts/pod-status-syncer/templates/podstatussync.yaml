{{- /*
helm --wait would wait for this object to be Ready, which it is not before the hand-over or in a dry run. Helm does not
wait for hooks, so a hook creates the object if it is absent. So it outlasts the release.
An object of format 1 is an ordinary part of its release and must stay so, or Helm would delete it.
*/ -}}
{{- if and .Values.statusResource.enabled .Values.statusResource.create }}
{{- $name := include "syncer.statusResource" . }}
{{- $home := include "syncer.home" . }}
{{- $found := lookup "pod-status-syncer.dev/v1alpha1" "PodStatusSync" $home $name }}
{{- if or (not $found) (eq (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $found) .Release.Name) }}
apiVersion: pod-status-syncer.dev/v1alpha1
kind: PodStatusSync
metadata:
  name: {{ $name | quote }}
  namespace: {{ $home | quote }}
  labels:
    {{- include "syncer.labels" . | nindent 4 }}
  {{- if not $found }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: hook-failed
  {{- end }}
spec: {}
{{- end }}
{{- end }}
