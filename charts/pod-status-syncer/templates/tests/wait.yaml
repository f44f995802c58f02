apiVersion: v1
kind: Pod
metadata:
  name: {{ printf "%s-test" (include "syncer.fullname" .) | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (dict "app.kubernetes.io/component" "test") (include "syncer.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  restartPolicy: Never
  {{- include "syncer.pod" . | nindent 2 }}
  containers:
    - name: wait
      args: [wait, --timeout, {{ .Values.test.timeout | quote }}]
      {{- include "syncer.container" . | nindent 6 }}
