{{- define "syncer.podRules" -}}
- apiGroups: [""]
  resources: [pods]
  verbs: [get, list, watch]
- apiGroups: [""]
  resources: [pods/status]
  verbs: [patch]
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims]
  verbs: [get]
{{- end -}}

{{- define "syncer.homeRules" -}}
{{- $vcluster := include "syncer.vcluster" . -}}
{{- include "syncer.podRules" . }}
# For `wait`.
- apiGroups: [apps]
  resources: [statefulsets, deployments]
  resourceNames: [{{ default $vcluster .Values.controlPlane.workload | base | quote }}]
  verbs: [get]
{{- if .Values.leaderElect }}
# RBAC cannot limit create to a name.
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [pod-status-syncer-{{ $vcluster }}]
  verbs: [get, update]
{{- end }}
{{- if .Values.statusResource.enabled }}
- apiGroups: [pod-status-syncer.dev]
  resources: [podstatussyncs]
  resourceNames: [{{ include "syncer.statusResource" . | quote }}]
  verbs: [list, watch]
- apiGroups: [pod-status-syncer.dev]
  resources: [podstatussyncs/status]
  resourceNames: [{{ include "syncer.statusResource" . | quote }}]
  verbs: [patch]
{{- end }}
{{- end -}}

{{- if .Values.rbac.create }}
{{- /* An empty namespace stands for the whole cluster. */}}
{{- $elsewhere := ternary (list "") .Values.extraHostNamespaces .Values.allHostNamespaces }}
{{- range $namespace := prepend $elsewhere .Release.Namespace | uniq }}
{{- $home := eq $namespace $.Release.Namespace }}
{{- $kind := ternary "ClusterRole" "Role" (empty $namespace) }}
{{- $metadata := include "syncer.metadata" (list $ dict) | fromYaml }}
{{- if not $home }}
{{- $_ := set $metadata "name" (printf "%s-%s" $.Release.Namespace $metadata.name) }}
{{- $_ := set $metadata "namespace" $namespace }}
{{- if not $namespace }}{{ $_ := unset $metadata "namespace" }}{{ end }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- toYaml $metadata | nindent 2 }}
rules:
  {{- include (ternary "syncer.homeRules" "syncer.podRules" $home) $ | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $metadata.name | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ include "syncer.serviceAccount" $ | quote }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
{{- end }}
