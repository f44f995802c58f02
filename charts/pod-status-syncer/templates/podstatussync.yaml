{{- if and .Values.statusResource.enabled .Values.statusResource.create }}
apiVersion: pod-status-syncer.dev/v1alpha1
kind: PodStatusSync
metadata:
  name: {{ include "syncer.statusResource" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "syncer.labels" . | nindent 4 }}
spec: {}
{{- end }}
