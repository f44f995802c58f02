{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "syncer.monitoringMetadata" (list . .Values.dashboard.labels) | nindent 2 }}
data:
  pod-status-syncer.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
