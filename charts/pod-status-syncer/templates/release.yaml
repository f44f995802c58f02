{{- if or (include "syncer.fallback" .) (and .Values.leaderElect .Values.rbac.create) }}
# For as long as this exists, the fallback runs with the rules that the daemon last ran with. Nothing holds it.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: {{ printf "release.%s.%s" .Release.Namespace .Release.Name | quote }}
  namespace: {{ include "syncer.home" . | quote }}
  labels:
    {{- include "syncer.labels" . | nindent 4 }}
{{- end }}
