{{- /*
`helm template | kubectl apply` would run this Pod at once, and could never update it. Helm knows single kinds only
when it has asked a cluster, so plain `helm template` leaves the Pod out.
*/ -}}
{{- if .Capabilities.APIVersions.Has "v1/Pod" }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ printf "%s-test" (include "syncer.fullname" .) | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "syncer.podLabels" (list . "test") | nindent 4 }}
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
{{- end }}
